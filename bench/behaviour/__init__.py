"""Calling a user's network or plug-in on fixed inputs, to tell whether it still does what it did."""
