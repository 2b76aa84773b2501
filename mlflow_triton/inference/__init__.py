"""Predictions: typing inputs from the server's description of a model, and shaping the results."""
