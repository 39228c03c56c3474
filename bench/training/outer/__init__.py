"""Outer optimisers: how the per-example losses are weighted before they become one gradient."""
