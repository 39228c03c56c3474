"""The command line: a thin layer over the Python functions, and the only code that prints."""
