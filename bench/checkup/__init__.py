"""`make gpu`: checking and measuring a GPU in ten minutes."""
