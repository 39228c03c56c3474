"""Moved to `bench/methods.py`."""

from bench.methods import METHODS
from bench.methods import method_named as method_row

__all__ = ["METHODS", "method_row"]
