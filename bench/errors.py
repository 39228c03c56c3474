"""Failures that the command line reports as one message, without a traceback."""


class BenchError(Exception):
    """Its message tells the user all there is to know."""


class UsageError(BenchError, ValueError):
    """Something the user gave cannot be used; the message says what to change."""


class ModelError(UsageError):
    """A checkpoint, architecture or normalisation cannot be used."""


class AttackError(UsageError):
    """An attack cannot be run as asked, or not on this model."""


class ResultError(UsageError):
    """A stored result is damaged or of a newer format."""


class RunError(BenchError, RuntimeError):
    """Work that began well could not go on; what was saved so far still loads."""


class Diverged(RunError):
    """Training's loss or outputs stopped being finite."""
