"""What runs in Triton's own Python process, with only the standard library and NumPy."""
