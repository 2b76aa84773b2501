"""What runs in the model's environment."""
