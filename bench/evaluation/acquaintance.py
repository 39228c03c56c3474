"""What `bench.attack` learns about a model in its first call, and keeps for as long as the model lives."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bench.attacks import checks
from bench.attacks.adaptation import adapt
from bench.attacks.attack_model import AttackModel
from bench.attacks.surrogates import Surrogate
from bench.attacks.verifier import Verifier
from bench.errors import ModelError
from bench.evaluation.target import Target
from bench.hardware.tuning import Tuned, batch_rows, pass_flops, training_dtype, tune, untuned
from bench.models.python_state import python_state
from bench.progress import SILENT
from bench.threats import Threat
from bench.wording import dimensions

_EXAMPLES_LOOKED_AT, _EXAMPLES_TO_CHOOSE_SURROGATES = 4, 32
_FLOPS_THAT_REPAY_A_COPY = 5e5  # For a smaller network, following its weights costs more than the copy saves.


class Acquaintance:
    """It holds for any weights, until the model's Python state changes. It never refers to the model itself."""

    def __init__(self, network: nn.Module, x: Tensor, may_copy: bool) -> None:
        few = x[:_EXAMPLES_LOOKED_AT]
        logits = network(few.clone())
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            found = dimensions(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ModelError(f"The model must return one logit for each class and example, but returns {found}.")
        self.inputs, self.outputs, self.rows = (x.shape[1:], x.device), logits.shape[1], batch_rows(network, few)
        self.random = "random_output" in checks.check_outputs(Verifier(network), few)
        self.state: list[Any] | None = None
        self._may_copy = may_copy and not self.random and pass_flops(network, few) >= _FLOPS_THAT_REPAY_A_COPY
        self._has_gradient = False
        self._copy: Tuned | None = None
        self._surrogates: tuple[Threat, list[Surrogate]] | None = None

    def for_pgd(self, network: nn.Module, x: Tensor, rows: int, plain: bool) -> AttackModel:
        """Return the quick copy that training would use, with the present weights, or else the model itself."""
        few, itself = x[:_EXAMPLES_LOOKED_AT], untuned(network, rows).attack_model
        if not self._has_gradient and not itself.forward(few.clone().requires_grad_()).requires_grad:
            raise ModelError('No gradient reaches the model\'s input, so PGD can do nothing. Use attack="fast".')
        self._has_gradient = True
        if plain or not self._may_copy or _has_hooks(network):
            return itself
        if self._copy is None:
            # The shallow copy shares all layers and weights, and lets the model itself be collected.
            with torch.autocast(x.device.type, enabled=False):
                self._copy = tune(copy.copy(network), few, 0, training_dtype(x.device), SILENT)
        self._copy.refresh()
        quick = self._copy.attack_model
        return AttackModel(quick.network, rows, channels_last=quick.channels_last)

    def surrogates(self, target: Target) -> list[Surrogate]:
        """Choose the surrogates as an evaluation does, unless that was last done under the same threat."""
        x, verifier = target.subject.first(_EXAMPLES_TO_CHOOSE_SURROGATES), target.verifier
        ball = target.threat.as_ball(x[0].numel())
        if not self._surrogates or self._surrogates[0] != ball:
            # The predictions stand in for the labels, so that every example counts as classified correctly.
            y = verifier.logits(x).argmax(1)
            found = adapt(target.subject.model, target.attack_model(None), verifier, ball, x, y)
            self._surrogates = ball, found.surrogates
        return self._surrogates[1]


_acquaintances: WeakKeyDictionary[nn.Module, Acquaintance] = WeakKeyDictionary()


def acquaintance_with(model: nn.Module, network: nn.Module, x: Tensor) -> Acquaintance:
    """Look at a model only if it is new or has changed. `network` is the model as it was lent, perhaps a copy.

    The caller stores the model's `state` when it is done, so that what its own passes change does not count.
    """
    known = _acquaintances.get(model)
    if not known or known.inputs != (x.shape[1:], x.device) or known.state != python_state(model):
        # A model that has changed once may do so before every call, and a new copy each time would never repay.
        known = _acquaintances[model] = Acquaintance(network, x, may_copy=network is model and not known)
    return known


def _has_hooks(model: nn.Module) -> bool:
    """A copy would miss a hook that is added or removed later."""
    return any(
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
        for layer in model.modules()
    )
