"""Train classifiers adversarially, evaluate their robustness, and rank them."""

__version__ = "0.1.0"
