"""Choosing how attacks run on this machine: which copy of the model, in what precision, compiled or not.

Every choice follows from the model, the job's size and the hardware, so that a resumed run repeats it. Only cuDNN
picks its algorithms by a clock. Each speed-up is held against the plain model in fp32, and dropped with a notice.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from bench.attacks.attack_model import AttackModel, Network
from bench.attacks.modes import autotuned_convolutions as autotuned_convolutions
from bench.attacks.modes import eval_mode, full_precision, seeded
from bench.attacks.surrogates import Surrogate, reattached
from bench.errors import ModelError, out_of_memory
from bench.hardware.devices import own_random_state
from bench.models.folding import FoldedCopy
from bench.progress import Progress
from bench.threats.tensors import unit
from bench.wording import cause

# Compiling takes about half a minute and saves a share of each pass, so only a long job repays it.
_FLOPS_THAT_REPAY_COMPILING = {"cpu": 1.5e13, "cuda": 2e16}
# In fp32 on a CPU, a smaller network's passes get slower.
_FEWEST_FLOPS_TO_COMPILE_IN_FP32 = 5e7
# On a CPU, a batch's activations should stay in the cache; on a GPU, fill it.
_FLOPS_PER_BATCH = {"cpu": 3.6e10, "cuda": 6e11}
_VALUES_PER_BATCH = {"cpu": 2**19, "cuda": 2**23}
# Below this a pass is bound by memory and launches, and 16 bits gain nothing.
_FLOPS_THAT_REPAY_HALF = {"cpu": 2e6, "cuda": 5e7}
# A larger network keeps a GPU busy between launches, so a CUDA graph would cost memory and gain nothing.
_MOST_FLOPS_TO_CAPTURE = 2e9
_KNOWN_CODE = ("torch.nn.", "torch._C.", "bench.models.")
_T = TypeVar("_T")
_LOGIT_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 1e-1}


@dataclass(frozen=True)
class Tuned:
    attack_model: AttackModel
    refresh: Callable[[], None] = lambda: None  # call after the model's weights change
    dtype: torch.dtype = torch.float32

    def within_memory(self, work: Callable[[], _T]) -> _T:
        """If memory runs out, free all that `--plain` would not hold, and call `work` again."""
        try:
            return work()
        except RuntimeError as error:
            if not out_of_memory(error) or not drop_speed_ups(self.attack_model):
                raise
        return work()


def drop_speed_ups(attack_model: AttackModel) -> bool:
    """Free the graphs and the copy of the model. Returns whether there were any."""
    copy = attack_model.network
    if not isinstance(copy, FoldedCopy) or (copy.released and not attack_model.replays):
        return False
    copy.release()
    attack_model.compiled = False
    attack_model.drop_graphs()
    attack_model.note("Memory ran out, so attacks go on with the model itself.")
    return True


def pass_flops(model: nn.Module, x: Tensor) -> int:
    """Multiplications and additions in one example's forward pass."""
    counter = FlopCounterMode(display=False)
    # The counter trips over a model that takes gradients itself; what it has counted by then will do.
    with suppress(RuntimeError, AssertionError, KeyError), torch.no_grad(), counter:
        model(x[:1].clone())
    return max(1, counter.get_total_flops())


def batch_rows(model: nn.Module, x: Tensor) -> int:
    """How many examples like `x` to put through `model` at once."""
    kind = "cuda" if x.is_cuda else "cpu"
    rows = min(_FLOPS_PER_BATCH[kind] / pass_flops(model, x), _VALUES_PER_BATCH[kind] / x[0].numel(), 2048)
    fewest = min(4, max(1, 4 * _VALUES_PER_BATCH[kind] // x[0].numel()))  # fewer only for huge images
    return 1 << int(math.log2(max(rows, fewest)))


def training_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def evaluation_dtype(device: torch.device) -> torch.dtype:
    """For attacks that compare margins, which bf16 blurs. fp16 is as exact as a GPU's default fp32 convolution."""
    return torch.float16 if device.type == "cuda" else torch.float32


def pgd_dtype(device: torch.device) -> torch.dtype:
    """Evaluation's PGD only follows gradients, so bf16 will do where there is no fp16."""
    return torch.float16 if device.type == "cuda" else training_dtype(device)


def untuned(model: nn.Module, rows: int) -> Tuned:
    # A clone, since a model may normalise its input in place.
    return Tuned(AttackModel(lambda x: model(x.clone()), rows))


def tune_for_training(
    model: nn.Module,
    x: Tensor,
    passes: float,
    rows: int,
    progress: Progress,
    *,
    attacked: bool,
    plain: bool,
    capture: bool,
) -> Tuned:
    """Like `tune`. If the model is to be `attacked`, the attack model has gradients even where the model cuts them."""
    with eval_mode(model):
        if attacked and (network := _around_cuts(model, x[:8], progress)):
            return Tuned(AttackModel(network, rows))
        if plain:
            return untuned(model, rows)
        return tune(model, x, passes, training_dtype(x.device), progress, most_rows=rows, capture=capture)


def _around_cuts(model: nn.Module, x: Tensor, progress: Progress) -> Network | None:
    """A network on whose gradient one step gets clearly further than on the model's own, if there is one."""
    own = untuned(model, len(x)).attack_model
    with own_random_state(x.device):
        mine = _rise(own, own, x)
        if (theirs := _rise(AttackModel(network := reattached(model)), own, x)) is not None and (
            mine is None or theirs > 1.1 * abs(mine)
        ):
            progress.note("The network cuts its gradient with no_grad or detach. Attacks take it all the same.")
            return network
        if mine:
            return None
        for surrogate in (Surrogate("cuts", attached, forced=True) for attached in (True, False)):
            if _rise(AttackModel(surrogate.network(model)), own, x):
                progress.note(f"The network has no gradient of its own, so attacks use {surrogate}.")
                return surrogate.network(model)
    if mine is None:
        raise ModelError(
            "No gradient reaches the network's input, so attacks would change nothing and training would not be "
            "adversarial. Make its forward pass differentiable, or pass --eps 0."
        )
    return None  # a last layer that starts at zero, say


def _rise(guide: AttackModel, own: AttackModel, x: Tensor) -> float | None:
    """How far a small step on `guide`'s gradient moves the model's logits, or None if the input is not in its graph."""
    leaf = x.detach().requires_grad_()
    try:
        with seeded(0), torch.enable_grad():
            logits = guide.forward(leaf)
            (gradient,) = torch.autograd.grad(logits, leaf, _slopes(logits))
    except RuntimeError as error:
        if out_of_memory(error):
            raise
        return None
    moved = []
    for point in ((x + 0.01 * gradient.nan_to_num().sign()).clamp(x.min().clamp_max(0), x.max().clamp_min(1)), x):
        with seeded(0):
            moved.append((own.logits(point) * _slopes(logits)).sum())
    return float(moved[0] - moved[1])


def tune(
    model: nn.Module,
    x: Tensor,
    passes: float,
    dtype: torch.dtype,
    progress: Progress,
    *,
    most_rows: int = 2**20,
    capture: bool = False,
) -> Tuned:
    """The quickest attack model that agrees with `model`, which is in eval mode, on the examples `x`.

    `passes` is the whole job's count of forward and backward passes of one example. `capture` is the user's word
    that their network may be replayed as a graph.
    """
    kind = "cuda" if x.is_cuda else "cpu"
    flops = pass_flops(model, x)
    rows = min(most_rows, batch_rows(model, x))
    copy = _faithful_copy(model, x[:8], dtype if flops >= _FLOPS_THAT_REPAY_HALF[kind] else torch.float32, progress)
    if copy is None:
        return untuned(model, rows)
    too_small = kind == "cpu" and copy.dtype == torch.float32 and flops < _FEWEST_FLOPS_TO_COMPILE_IN_FP32
    compiled = x.device.type != "mps" and not too_small and passes * flops >= _FLOPS_THAT_REPAY_COMPILING[kind]
    launch_bound = x.is_cuda and flops <= _MOST_FLOPS_TO_CAPTURE
    graphs = launch_bound and (capture or safe_to_capture(model))
    if launch_bound and not graphs:
        progress.note("This network runs without CUDA graphs. Pass --capture if its Python does the same every call.")
    attack_model = AttackModel(
        copy, rows, compiled=compiled, graphs=graphs, channels_last=copy.channels_last, note=progress.note
    )
    if compiled:
        progress.note("Compiling the model for the attacks.")
        _check_compiled(attack_model, model, x[torch.arange(rows) % len(x)], _LOGIT_TOLERANCE[copy.dtype])

    def refresh() -> None:
        with eval_mode(model):  # in which an adapter has merged into the weights that are copied
            copy.refresh()

    # Known layers hold no adapter, and switching modes takes a small network a fiftieth of its update.
    return Tuned(attack_model, copy.refresh if safe_to_capture(model) else refresh, copy.dtype)


def safe_to_capture(model: nn.Module) -> bool:
    """A replay skips Python. Only torch's layers and ours are known to hold no counter, schedule or host-side draw."""
    return all(map(_is_known, model.modules()))


def _is_known(layer: nn.Module) -> bool:
    hooks = [layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks]
    code = [type(layer), *filter(callable, vars(layer).values())]
    return not any(hooks) and all(f"{getattr(part, '__module__', None)}.".startswith(_KNOWN_CODE) for part in code)


def _check_compiled(attack_model: AttackModel, model: nn.Module, x: Tensor, tolerance: float) -> None:
    expected = _plainly_probed(model, x[:8])
    try:
        logits, gradient = _probe(attack_model, x)
    except Exception as error:  # the compiler, a kernel that it made, or the memory that either needs
        attack_model.stop_compiling(cause(error))
    else:
        if not _agree((logits[:8], gradient[:8]), expected, tolerance):
            attack_model.stop_compiling("compiled, it gave other results")


def _faithful_copy(model: nn.Module, x: Tensor, dtype: torch.dtype, progress: Progress) -> FoldedCopy | None:
    expected = _plainly_probed(model, x)
    for precision in dict.fromkeys([dtype, torch.float32]):
        for fold, channels_last in [(True, True), (True, False), (False, True), (False, False)]:
            try:
                copy = FoldedCopy(model, fold=fold, channels_last=channels_last and x.ndim == 4, dtype=precision)
                found = _probe(AttackModel(copy, channels_last=copy.channels_last), x)
            except Exception:  # a user's model may refuse tracing, copying or a layout in any way
                continue
            if _agree(found, expected, _LOGIT_TOLERANCE[precision]):
                if precision != dtype:
                    progress.note("In 16 bits the model fails or gives other results, so attacks run in fp32.")
                if not fold and any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
                    progress.note("The model cannot be traced, so attacks run on it with BatchNorm unfolded.")
                return copy
    progress.note("The model cannot be copied faithfully, so attacks run on the model itself.")
    return None


def _plainly_probed(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    with full_precision(x.device):
        return _probe(untuned(model, len(x)).attack_model, x)


def _probe(attack_model: AttackModel, x: Tensor) -> tuple[Tensor, Tensor]:
    return attack_model.gradient(x, _slopes)


def _slopes(logits: Tensor) -> Tensor:
    return torch.linspace(-1, 1, logits.shape[1], device=logits.device).expand_as(logits)


def _agree(found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], tolerance: float) -> bool:
    """Gradients count too: tracing drops hooks and custom backward functions, which only they reveal."""
    if found[0].shape != expected[0].shape:
        return False
    logits_agree = (found[0] - expected[0]).abs().max() <= tolerance * expected[0].abs().max()
    return bool(logits_agree and (unit(found[1]) - unit(expected[1])).flatten(1).norm(dim=1).median() < 0.5)
