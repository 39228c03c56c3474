"""The one error this package raises for a user's mistake."""


class ModelError(ValueError):
    """A checkpoint, architecture or normalisation cannot be used; the message says why."""
