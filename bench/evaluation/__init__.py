"""From a model and test data to a stored result."""
