"""Proofs that an example has no break, by linear relaxation. Start with `prover.py`."""
