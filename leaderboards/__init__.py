"""Stored results, and the rankings made from them. Nothing here imports torch."""
