"""The one error this package raises for a user's mistake."""


class ResultError(ValueError):
    """A stored result is damaged or of a newer format; the message names it."""
