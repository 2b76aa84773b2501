"""Real servers and small models that the tests share."""
