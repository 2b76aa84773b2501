"""Scoring files and data sets."""
