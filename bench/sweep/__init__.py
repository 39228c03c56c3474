"""A grid of runs: trained, evaluated and ranked."""
