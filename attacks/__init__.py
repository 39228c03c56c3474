"""Attacks on a classifier within a threat model."""
