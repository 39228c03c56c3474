"""Data sets: reading them, serving batches, augmenting them."""
