"""The one error this package raises for a user's mistake."""


class AttackError(ValueError):
    """An attack cannot be run as asked, or not on this model; the message says why."""
