"""Failures that the command line reports as one message, without a traceback."""


class UsageError(ValueError):
    """Something the user gave cannot be used; the message says what to change."""


class RunError(RuntimeError):
    """Work that began well could not go on; what was saved so far still loads."""
