"""Finding out whether some surrogate of a model leads an attack further than the model's own gradients do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.attacks import output_gradients
from bench.attacks.attack_model import AttackModel, Network, are_probabilities, on_logits
from bench.attacks.culprits import with_steps_named
from bench.attacks.modes import seeded
from bench.attacks.searches import gradient_search
from bench.attacks.surrogates import InnerLogits, Surrogate
from bench.attacks.verifier import Verifier
from bench.errors import out_of_memory
from bench.threats import Threat
from bench.threats.tensors import length, unit

Response = tuple[Tensor, Tensor]
_COMPARED, _STEPS = 16, 10
# A surrogate's perturbations are tried at these sizes, as powers of two times the radius.
_SIZES = [power / 2 for power in range(-6, 11)]
# In the same powers of two, a surrogate this far ahead is worth a search, and one this far behind is not.
_AHEAD, _BEHIND = 0.05, 0.1
_MOST_SURROGATES = 3
_SHATTERED = 0.8  # Two gradients of length one that are this far apart are as good as unrelated.
_TINY_LOGITS = 0.1  # Where the logits span less, the cross-entropy no longer tells the likeliest rival.


@dataclass(frozen=True)
class Adaptation:
    surrogates: list[Surrogate]  # They are searched in turn, the best first.
    advantage: float = 1.0  # The model's own gradients need this many times the best surrogate's perturbation.


def looks_ordinary(model: Network, plain: AttackModel, threat: Threat, x: Tensor) -> bool:
    """Say, in about nine passes an example, whether nothing calls for `adapt` and the other checks.

    The outputs are the last layer's logits, neither saturated nor tiny. The gradient is not zero, survives a small
    move, and leads uphill, about as far as one that goes around everything between the layers.
    """
    with seeded(1):
        point = threat.random_point(x)
        near = threat.project(point + 0.05 * threat.start(x), x)
    logits, gradient = plain.gradient(point, lambda logits: _toward_the_next(logits, logits.argmax(1)))
    y, gradient, top = logits.argmax(1), unit(gradient), logits.softmax(1).amax(1)
    if are_probabilities(logits) or top.amax() == 1 or (logits.amax(1) - logits.amin(1)).amax() < _TINY_LOGITS:
        return False
    if not length(gradient).amin() > 0.5 or length(gradient - _response(plain, near, y)[1]).median() > _SHATTERED:
        return False

    watcher = InnerLogits(len(x), None, logits.shape[1])
    try:
        bypassing = AttackModel(lambda x: Surrogate("everywhere", forced=True).run(model, x, watcher), len(x))
        other = _response(bypassing, point, y)
    except Exception as error:  # A model may object to a surrogate in any way.
        if out_of_memory(error):
            raise
        return False
    if not all(_same_logits(logits, watcher.seen[which]) for which in watcher.candidates(logits)):
        return False

    def rise(gradient: Tensor) -> Tensor:
        moved = threat.project(point + 0.5 * threat.radius * threat.stride(gradient, x), x)
        return ((plain.logits(moved) - logits) * _toward_the_next(logits, y)).sum(1)

    rises = rise(gradient)
    return bool(rises.amin() > 0 and (_alike((logits, gradient), other) or rise(other[1]).sum() < 1.1 * rises.sum()))


def adapt(model: Network, plain: AttackModel, verifier: Verifier, threat: Threat, x: Tensor, y: Tensor) -> Adaptation:
    """Choose surrogates on a few examples that the model classifies correctly. `plain` searches the model as it is.

    An ordinary model's surrogates all have its own gradient, so none is tried.
    """
    plain = on_logits(plain, x)
    few, their_labels = x[: min(_COMPARED, verifier.rows)], y[: min(_COMPARED, verifier.rows)]
    logits, gradient = _response(plain, few, their_labels)
    stepped = threat.project(few + threat.radius * threat.stride(gradient, few), few)
    attack_models, responses = {Surrogate(): plain}, [_response(plain, stepped, their_labels)]
    for surrogate, attack_model, response in _surrogates(
        model, threat, verifier.rows, stepped, their_labels, logits.shape[1]
    ):
        if not any(_alike(response, other) for other in responses):
            attack_models[surrogate] = attack_model
            responses.append(response)
    if len(attack_models) == 1 and not _is_shattered(plain, threat, few, their_labels):
        return Adaptation([Surrogate()])

    scores = {
        surrogate: _progress(attack_model, verifier, threat, x, y) for surrogate, attack_model in attack_models.items()
    }
    if _is_shattered(attack_models[best := max(scores, key=scores.__getitem__)], threat, few, their_labels):
        surrogate = replace(best, smoothed=True)
        scores[surrogate] = _progress(
            on_logits(surrogate.attack_model(model, threat, verifier.rows), x), verifier, threat, x, y
        )
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    if (lead := scores[ranked[0]] - scores[Surrogate()]) < _AHEAD:
        return Adaptation([Surrogate()])
    chosen = [surrogate for surrogate in ranked[:_MOST_SURROGATES] if scores[ranked[0]] - scores[surrogate] <= _BEHIND]
    return Adaptation([with_steps_named(surrogate, model, few) for surrogate in chosen], 2**lead)


def _surrogates(
    model: Network, threat: Threat, rows: int, x: Tensor, y: Tensor, classes: int
) -> Iterator[tuple[Surrogate, AttackModel, Response]]:
    """Yield the surrogates that run on this model, the least intrusive first."""
    watcher = InnerLogits(len(x), None, classes)
    with torch.no_grad(), seeded(0):
        exits = watcher.candidates(Surrogate().run(model, x, watcher))
    for bridges in (None, "cuts", "everywhere"):
        ways = [(True, True), (False, True), (False, False)] if bridges else [(True, False)]
        for inner_logits in [None, *exits] if bridges else exits:
            for surrogate in (Surrogate(bridges, *way, inner_logits, classes) for way in ways):
                try:
                    attack_model = on_logits(surrogate.attack_model(model, threat, rows), x[:2])
                    response = _response(attack_model, x, y)
                except Exception as error:  # A model may object to a surrogate in any way.
                    if out_of_memory(error):
                        raise
                    continue
                yield surrogate, attack_model, response
                break


def _response(attack_model: AttackModel, x: Tensor, y: Tensor) -> Response:
    """Return the logits, and the gradient toward the next class. A random model draws the same numbers each time."""
    with seeded(0):
        logits, gradient = attack_model.gradient(x, lambda logits: _toward_the_next(logits, y))
    return logits, unit(gradient.nan_to_num(0.0, 0.0, 0.0))


def _toward_the_next(logits: Tensor, y: Tensor) -> Tensor:
    return (F.one_hot((y + 1) % logits.shape[1], logits.shape[1]) - F.one_hot(y, logits.shape[1])).to(logits)


def _alike(first: Response, second: Response) -> bool:
    return _same_logits(first[0], second[0]) and bool((length(first[1] - second[1]) < 0.15).all())


def _same_logits(first: Tensor, second: Tensor) -> bool:
    """Compare logits up to a scale and a shift, which change nothing for the fast attack."""
    one, other = (unit((logits - logits.mean(1, keepdim=True))[None]) for logits in (first, second))
    return bool(length(one - other) < 0.01)


def _is_shattered(attack_model: AttackModel, threat: Threat, x: Tensor, y: Tensor) -> bool:
    """Say whether a move of a twentieth of the radius leaves an unrelated gradient."""
    with seeded(1):
        near = threat.project(x + 0.05 * threat.start(x), x)
    return bool(length(_response(attack_model, x, y)[1] - _response(attack_model, near, y)[1]).median() > _SHATTERED)


def _progress(attack_model: AttackModel, verifier: Verifier, threat: Threat, x: Tensor, y: Tensor) -> float:
    """Score how small a multiple of a short search's perturbation fools the unmodified model. Higher is smaller.

    It reads only the predicted classes, which a distorted output cannot fake.
    """

    def search(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        rivals = ~output_gradients.is_class(attack_model.logits(x), y)
        return gradient_search(attack_model, threat, _STEPS, x, y, rivals, x)

    with seeded(0):
        change = attack_model.in_batches(search, x, y)[0] - x
        wrong = [verifier.logits(threat.clip(x + 2**size * change)).argmax(1) != y for size in _SIZES]
    return float(torch.stack(wrong).float().sum(0).mean()) * (_SIZES[1] - _SIZES[0])
