"""Whether a user's network computes what it did in training, and whether a checkpoint holds all of it."""

import copy

import torch
from torch import Tensor, nn

from bench.behaviour.sampling import (
    Output,
    fixed_inputs,
    fixed_noise,
    set_fixed_weights,
    take_sample,
    undisturbed,
)
from bench.errors import ModelError
from bench.models.model_source import ModelSource
from bench.models.outputs import tensors_in
from bench.models.registry import build_network
from bench.plugins.hashing import plugin_digest
from bench.plugins.naming import plugin_in
from bench.records.behaviour import Probe, Sample
from bench.records.run import Card
from bench.records.upgrade import former_hashes
from bench.wording import listing

_INPUTS = 4
_ROUNDING = 2e-3
# Later draws move the inputs this far. That shows how much a 16-bit or discontinuous network magnifies rounding.
_JITTER = 1e-4


def sample_logits(network: nn.Module, card: Card, device: torch.device) -> Sample | None:
    """Sample the network with the weights that it has, in eval mode. The network itself is not run."""

    def draw(device: torch.device, number: int) -> list[Output]:
        if device not in copies:
            copies[device] = _copy_of(network).to(device).to(memory_format=torch.contiguous_format).eval()
        return [_logits(copies[device], card, device, number)]

    copies: dict[torch.device, nn.Module] = {}
    return take_sample(draw, _probe(card), device)


def sample_architecture(arch: str, probe: Probe, device: torch.device) -> Sample | None:
    """Sample the network with fixed weights, so that all seeds give one sample. Train mode shows its dropout too."""

    def draw(device: torch.device, number: int) -> list[Output]:
        return [_logits(with_fixed_weights(arch, probe, device).train(), probe, device, number)]

    return take_sample(draw, probe, device)


def with_fixed_weights(arch: str, probe: Probe, device: torch.device) -> nn.Module:
    with undisturbed(device, seed=0):
        network = _built(arch, probe, device)
    set_fixed_weights(network)
    return network


def refuse_unsaved_state(card: Card, device: torch.device) -> None:
    """Build the network twice and give the second the state of the first. The two must then compute the same."""
    try:
        with undisturbed(device, seed=1):
            saved = _built(card.arch, _probe(card), device)
            set_fixed_weights(saved)
        with undisturbed(device, seed=2):
            loaded = _built(card.arch, _probe(card), device)
            loaded.load_state_dict(saved.state_dict())
    except (RuntimeError, ValueError):  # The check of the first checkpoint's logits still stands.
        return
    before = sample_logits(saved, card, device)
    if before and before.contradicts(sample_logits(loaded, card, device)):
        suspects = listing(_unregistered_members(saved)) or "something"
        raise ModelError(
            f"{card.arch} keeps {suspects} outside its state_dict(), so a checkpoint could not restore the network. "
            "Put layers in an nn.ModuleList or nn.ModuleDict, and tensors in an nn.Parameter or register_buffer."
        )


def check_network(network: nn.Module, arch: str, source: ModelSource, device: torch.device) -> dict[str, str]:
    """Refuse a checkpoint's network if it no longer gives the stored logits. Return the flags that a result must carry.

    A user who names the network with --arch may mean another one. That is flagged and not refused.
    """
    card = source.card
    if card is None:
        return {}
    plugin = plugin_in(arch)
    name = plugin.label if plugin else arch
    if card.logits:
        if not card.logits.contradicts(sample_logits(network, card, device)):
            return {}
        if not source.arch_was_named:
            raise ModelError(
                f"{arch} no longer gives the logits that it gave when {source.name} was saved. Its code has changed, "
                "or a setting that it reads, or it keeps trained state outside its state_dict(). "
                f"Restore the code as it was. To use the weights in the network as it is now, pass --arch {arch}."
            )
        return {"other_network": f"{name} is not the network that was trained: it gives other logits."}
    trained = card.training.code.get("arch") if card.training else None
    if plugin and trained and trained not in (plugin_digest(plugin), *former_hashes(plugin)):
        return {"other_network": f"The code of {name} has changed since training, so it may be another network."}
    return {}


def _probe(card: Card) -> Probe:
    return Probe(tuple(card.shape), card.classes, _INPUTS)


def _built(arch: str, probe: Probe, device: torch.device) -> nn.Module:
    # The copy matters where `arch` names one shared instance, which may be the one in training.
    network = _copy_of(build_network(arch, probe.shape, probe.classes)).float().to(device)
    if any(map(nn.parameter.is_lazy, network.parameters())):
        network(fixed_inputs(_INPUTS, probe.shape).to(device))
    return network


def _copy_of(network: nn.Module) -> nn.Module:
    """Copy the network. `deepcopy` alone refuses a tensor from the middle of a graph, and a lazy buffer."""
    attributes = [value for layer in network.modules() for value in vars(layer).values()]
    copies = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    copies |= {id(buffer): nn.UninitializedBuffer() for buffer in network.buffers() if nn.parameter.is_lazy(buffer)}
    return copy.deepcopy(network, copies)


def _logits(network: nn.Module, sizes: Card | Probe, device: torch.device, draw: int) -> Output:
    x = fixed_inputs(_INPUTS, tuple(sizes.shape))
    if draw:
        x = x.lerp(fixed_noise(*x.shape, seed=draw), _JITTER)
    outputs = list(tensors_in(network(x.to(device))).values())
    logits = [output for output in outputs if output.shape[-1:] == (sizes.classes,)] or outputs
    # Without asinh, a class that is masked with a huge negative number would hide all the others.
    return Output(torch.cat([output.float().flatten() for output in logits]).asinh(), _ROUNDING)


def _unregistered_members(network: nn.Module) -> list[str]:
    """Name the plain attributes that hold layers or tensors."""
    names = []
    for path, layer in network.named_modules():
        for name in vars(layer).keys() - vars(nn.Module()).keys():
            value = getattr(layer, name)
            members = list(value.values()) if isinstance(value, dict) else value
            if not isinstance(members, list | tuple):
                members = [members]
            if any(isinstance(member, nn.Module | Tensor) for member in members):
                names.append(f"{path}.{name}".lstrip("."))
    return sorted(names)
