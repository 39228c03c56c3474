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


# Only CUDA's allocator raises torch.OutOfMemoryError. The others, and cuBLAS and cuDNN, use these words.
# cuDNN's last two mean that no algorithm's workspace fitted.
_NO_MEMORY = (
    *("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "ALLOCATION_FAILED"),
    *("unable to find an engine", "Unable to find a valid cuDNN algorithm"),
)


def out_of_memory(error: BaseException | None) -> bool:
    """Say whether memory ran out, even if that failure was raised again as another error."""
    if error is None:
        return False
    by_type = any(kind.__name__ in ("OutOfMemoryError", "MemoryError") for kind in type(error).__mro__)
    return by_type or any(words in str(error) for words in _NO_MEMORY) or out_of_memory(error.__cause__)
