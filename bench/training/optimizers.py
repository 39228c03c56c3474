"""Building a run's optimiser, and Muon."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from bench.errors import UsageError
from bench.models.heads import head_parameters
from bench.plugins.calling import Bound, shown
from bench.training.own_optimizers import has_modes
from bench.training.plugins import no_context
from bench.training.settings import TrainSettings

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 3
# AdamW's rate beside Muon's: for the last layer and embeddings, and for biases and scales, which are about one in size.
_RATE_OF_TABLES, _RATE_OF_VECTORS = 0.075, 0.6
# A patch embedding, or a bare parameter that is looked up and not multiplied, such as Swin's table of position biases.
_NAME_OF_AN_EMBEDDING = re.compile(r"patch_?embed|(pos|embed|token|bias)[^.]*$")
_SMALLEST_PATCH = 4


def create_optimizer(
    settings: TrainSettings,
    plugin: Bound | None,
    model: nn.Module,
    x: Tensor,
    replays: bool,
    muon_takes_embeddings: bool,
) -> tuple[torch.optim.Optimizer, list[float]]:
    """Return the optimiser, and each of its groups' share of the scheduled rate.

    With `replays`, it may become part of a CUDA graph.
    """
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rates: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    optimizer: torch.optim.Optimizer
    if plugin:
        optimizer = _users_optimizer(plugin, model, settings.lr)
    elif settings.optimizer == "muon":
        hidden = _matrices(model) - head_parameters(model, x[:2])
        if not muon_takes_embeddings:
            hidden -= _input_embeddings(model, x)
        matrices = [parameter for parameter in parameters if parameter in hidden]
        others = [parameter for parameter in parameters if parameter not in hidden]
        optimizer = Muon(matrices, others, momentum=settings.momentum, capturable=replays, **rates)
    elif settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(parameters, momentum=settings.momentum, fused=replays or None, **rates)
    else:
        adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        optimizer = adam(
            parameters, betas=(settings.momentum, 0.999), fused=replays or None, capturable=replays, **rates
        )
    if settings.backbone_lr_ratio:
        _slow_the_backbone(optimizer, head_parameters(model, x[:2]), settings.backbone_lr_ratio)
    shares = [float(group["lr"]) / settings.lr for group in optimizer.param_groups]
    if replays:
        for group in optimizer.param_groups:
            group["lr"] = torch.tensor(group["lr"], device=x.device)  # A replayed graph reads the rate from there.
    return optimizer, shares


def _users_optimizer(plugin: Bound, model: nn.Module, lr: float) -> torch.optim.Optimizer:
    optimizer: Any = plugin(model, context=no_context(plugin))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"{plugin.where} must return a torch optimiser; it gave {shown(optimizer)}.")
    for group in optimizer.param_groups:
        # timm's layer decay leaves this factor for the scheduler to apply. A user may have applied it already.
        scale = group.get("lr_scale", 1)
        if not math.isclose(group["lr"], lr * scale):
            group["lr"] = group["lr"] * scale
    if isinstance(optimizer, torch.optim.LBFGS):
        model.to(memory_format=torch.contiguous_format)  # It views each gradient as one row.
    if has_modes(optimizer):
        optimizer.eval()  # type: ignore[attr-defined]  # Between epochs it is in this mode, so a resume expects it.
    return optimizer


def _matrices(model: nn.Module) -> set[Tensor]:
    """Find the weights with several rows and columns, apart from the tables of embedding layers."""
    tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    # A class token or a position embedding has several axes too, but only one row.
    matrices: set[Tensor] = {p for p in model.parameters() if p.ndim > 1 and 1 < len(p) < p.numel()}
    return matrices - tables


def _input_embeddings(model: nn.Module, x: Tensor) -> set[Tensor]:
    """Find a transformer's patch embedding and position tables, which Muon's author gives to AdamW."""
    found: set[Tensor] = {weight for name, weight in model.named_parameters() if _NAME_OF_AN_EMBEDDING.search(name)}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.in_channels == x.shape[1]:
            cuts_patches = layer.stride == layer.kernel_size and min(layer.kernel_size) >= _SMALLEST_PATCH
            if cuts_patches:
                found.add(layer.weight)
    return found


def _slow_the_backbone(optimizer: torch.optim.Optimizer, head: set[Tensor], ratio: float) -> None:
    """Split each group into its part of the head and its part of the backbone."""
    groups = []
    for group in optimizer.param_groups:
        options = {key: value for key, value in group.items() if key != "param_names"}
        if in_head := [parameter for parameter in group["params"] if parameter in head]:
            groups.append(options | {"params": in_head})
        if in_backbone := [parameter for parameter in group["params"] if parameter not in head]:
            groups.append(options | {"params": in_backbone, "lr": group["lr"] * ratio})
    optimizer.param_groups[:] = groups


class Muon(torch.optim.Optimizer):
    """Moves `matrices` by their Nesterov momentum, made nearly orthogonal, and `others` by AdamW (Jordan et al. 2024).

    torch's Muon takes no convolutions, and multiplies in bf16 even on a CPU that has to emulate it.
    """

    def __init__(
        self,
        matrices: list[Tensor],
        others: list[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        capturable: bool = False,
    ) -> None:
        groups: list[dict[str, Any]] = [
            {"params": matrices, "orthogonal": True},
            {"params": [p for p in others if p.ndim > 1], "lr": lr * _RATE_OF_TABLES},
            {"params": [p for p in others if p.ndim <= 1], "lr": lr * _RATE_OF_VECTORS, "weight_decay": 0},
        ]
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "capturable": capturable}
        super().__init__([group for group in groups if group["params"]], defaults | {"orthogonal": False})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["orthogonal"]:
                self._orthogonal_step(weights, group)
            elif weights:
                self._adam_step(weights, group)

    def _orthogonal_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(weight.grad)
            move = _orthogonalised(weight.grad.add(velocity, alpha=group["momentum"]).flatten(1))
            rows, columns = move.shape
            move *= max(1, rows / columns) ** 0.5
            weight.sub_(move.reshape(weight.shape).add_(weight, alpha=group["weight_decay"]).mul_(group["lr"]))

    def _adam_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["step"] = torch.zeros((), device=weight.device if group["capturable"] else "cpu")
                state |= {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
        means, squares, steps = ([self.state[w][key] for w in weights] for key in ("exp_avg", "exp_avg_sq", "step"))
        options = {name: group[name] for name in ("lr", "weight_decay", "capturable")}
        options |= {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False, "maximize": False}
        gradients = [weight.grad for weight in weights]
        adamw(weights, gradients, means, squares, [], steps, fused=group["capturable"] or None, **options)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Push the singular values toward one, by a Newton–Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
