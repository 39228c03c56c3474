"""Adversarial training: every method and outer optimiser through one step."""
