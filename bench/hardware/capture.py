"""Which networks may be replayed as CUDA graphs without being asked."""

from torch import nn

_KNOWN = ("torch.nn.", "torch._C.", "bench.models.")


def safe_to_capture(model: nn.Module) -> bool:
    """A replay skips Python. Only torch's layers and ours are known to hold no counter, schedule or host-side draw."""
    return all(map(_is_known, model.modules()))


def _is_known(layer: nn.Module) -> bool:
    hooks = [layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks]
    code = [type(layer), *filter(callable, vars(layer).values())]
    return not any(hooks) and all(f"{getattr(part, '__module__', None)}.".startswith(_KNOWN) for part in code)
