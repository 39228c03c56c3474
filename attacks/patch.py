"""The searches for a patch, which must choose its place as well as its content.

A place is the row and the column of the patch's top left corner.
"""

import math
from functools import partial

import torch
from torch import Tensor

from bench.attacks.aims import Aim, Best, luck_like
from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.hunt import Hunt, Leads
from bench.threats.regions import Patch, as_images
from bench.threats.tensors import unit

_MEMORY = 0.5  # Each step keeps this share of the average gradient.
_MOST_PLACES_SURVEYED = 256
_FEWEST_PLACES_SURVEYED = 16  # The effort is in proportion to the places, but it needs a floor.
_SHARE_TRYING_PLACES = 0.7  # of the steps that take PGD's place
_NOISE = 0.7  # The first gradient is taken this far toward pure noise, which wakes units that small changes would not.


def search(attack_model: AttackModel, threat: Patch, x: Tensor, start: Tensor, aim: Aim) -> Tensor:
    """Try a few patches, and spend the remaining steps on the content of the best.

    The tries follow the last gradient and pure luck in turn, since training teaches a network to mislead gradients.
    """
    low, high = threat.limits.reach(x)
    noise = luck_like(start)
    gradient = attack_model.gradient(x.lerp(low.lerp(high, noise), _NOISE), aim.gradient)[1].nan_to_num(0.0)
    best = Best(*_linear_best(threat, gradient, x))
    tries = int(_SHARE_TRYING_PLACES * threat.steps)
    for attempt in range(tries):
        if attempt % 2:
            gradient = luck_like(noise + attempt) - 0.5
        places, content = _linear_best(threat, gradient.nan_to_num(0.0), x)
        logits, gradient = attack_model.gradient(_Canvas(threat, x, places).with_patch(content), aim.gradient)
        best.offer(aim.score(logits), places, content)
    return _paint(attack_model, threat, threat.steps - 1 - tries, 2 * threat.step, x, aim, *best.kept)[0]


def find_breaks(hunt: Hunt, threat: Patch) -> None:
    """Try a lattice of places briefly. Then spend more on ever fewer of them, on their neighbours and on each rival."""
    model, lattice = hunt.attack_model, _lattice(threat, hunt.x)

    def share(of_the_places: float) -> int:
        return math.ceil(of_the_places * max(len(lattice), _FEWEST_PLACES_SURVEYED))

    def linear(x: Tensor, aim: Aim) -> Tensors:
        places, content = _linear_best(threat, model.gradient(x, aim.gradient)[1].nan_to_num(0.0), x)
        return _paint(model, threat, 0, 0, x, aim, places, content)

    def painted(leads: Leads, steps: int) -> Leads:
        return hunt.follow(leads, partial(_paint, model, threat, steps, threat.limits.width / 2), 2 * steps + 1)

    def restarted(leads: Leads, steps: int, places_away: int) -> Leads:
        def restart(x: Tensor, aim: Aim, places: Tensor, *_: Tensor) -> Tensors:
            moves = (hunt.random(len(x), 2) * (2 * places_away + 1)).long() - places_away
            places = (places + moves).clamp_min(0).minimum(lattice[-1])
            content = threat.limits.from_unit_range(hunt.random(len(x), as_images(x).shape[1], *threat.sides(x)))
            return _paint(model, threat, steps, threat.limits.width, x, aim, places, content.flatten(2))

        return hunt.follow(leads, restart, 2 * steps + 1)

    # On a linear model, this first round is the best attack that there is.
    leads = hunt.follow(hunt.each_rival(), linear, 3, keep=9)
    leads = hunt.merged(leads, painted(leads.best(share(1 / 32)), 10))
    everywhere = hunt.any_rival()
    everywhere = everywhere.repeated(len(lattice)).with_state(lattice.repeat_interleave(len(everywhere), 0))
    leads = hunt.merged(leads, restarted(everywhere, 3, 0)).best(share(1 / 5))
    leads = painted(leads, 8).best(share(1 / 16))
    hunt.follow(hunt.blind(leads.best(4)), partial(_repaint_at_random, hunt, threat, lattice, 500), 501)
    for reach in hunt.reaches(4):
        by_rival = hunt.against_each_rival(hunt.near(leads.best(share(1 / 32)), reach), 9)
        leads = hunt.merged(leads, restarted(by_rival, 8, 1)).best(share(1 / 16))
        leads = hunt.merged(leads, restarted(hunt.near(leads, reach / 4).repeated(2), 20, 1)).best(share(1 / 16))
        leads = hunt.merged(leads, painted(hunt.near(leads, reach / 8), 40)).best(share(1 / 16))
        leads = hunt.merged(leads, restarted(hunt.near(leads, reach / 32).repeated(2), 60, 1)).best(share(1 / 16))


def _lattice(threat: Patch, x: Tensor) -> Tensor:
    """Return places that cover the image evenly. The last is the bottom right corner."""
    lasts = [whole - side for whole, side in zip(as_images(x).shape[2:], threat.sides(x), strict=True)]
    most = math.isqrt(_MOST_PLACES_SURVEYED) if all(lasts) else _MOST_PLACES_SURVEYED
    spacing = 2 if threat.size > 2 else 1
    axes = [torch.linspace(0, last, min(most, math.ceil(last / spacing) + 1)).round().long() for last in lasts]
    return torch.cartesian_prod(*axes).to(x.device)


class _Canvas:
    """Reads and writes the values under each example's patch, indexed by example, channel and pixel."""

    def __init__(self, threat: Patch, x: Tensor, places: Tensor) -> None:
        self._x, (_, channels, _, image_width) = x, as_images(x).shape
        rows, columns = (
            places[:, axis, None] + torch.arange(side, device=x.device) for axis, side in enumerate(threat.sides(x))
        )
        self._pixels = (rows[:, :, None] * image_width + columns[:, None]).view(len(x), 1, -1).expand(-1, channels, -1)

    def under(self, values: Tensor) -> Tensor:
        return as_images(values).flatten(2).gather(2, self._pixels)

    def with_patch(self, content: Tensor) -> Tensor:
        return as_images(self._x).flatten(2).scatter(2, self._pixels, content).reshape(self._x.shape)


def _linear_best(threat: Patch, gradient: Tensor, x: Tensor) -> Tensors:
    """Return the places and the content that would be best if the model were linear."""
    low, high = threat.limits.reach(x)
    content = high.where(gradient > 0, low)
    by_place = threat.worth_by_place(as_images((content - x) * gradient).sum(1, keepdim=True))
    best = by_place.flatten(1).argmax(1)
    places = torch.stack([best // by_place.shape[3], best % by_place.shape[3]], 1)
    return places, _Canvas(threat, x, places).under(content)


def _paint(
    attack_model: AttackModel,
    threat: Patch,
    steps: int,
    first_step: float,
    x: Tensor,
    aim: Aim,
    places: Tensor,
    content: Tensor,
) -> Tensors:
    """Improve the content by ever smaller sign steps. Return the best point, its score, its place and its content."""
    canvas = _Canvas(threat, x, places)
    low, high = map(canvas.under, threat.limits.reach(x))
    content = content.clamp(low, high)
    best, average = Best(content), torch.zeros_like(content)
    for step in range(steps):
        logits, gradient = attack_model.gradient(canvas.with_patch(content), aim.gradient)
        best.offer(aim.score(logits), content)
        average.lerp_(unit(canvas.under(gradient).nan_to_num(0.0)), 1 - _MEMORY)
        content = content.add(average.sign(), alpha=first_step * (1 - step / steps) ** 2).clamp(low, high)
    best.offer(aim.score(attack_model.logits(canvas.with_patch(content))), content)
    return canvas.with_patch(best.kept[0]), best.scores, places, best.kept[0]


def _repaint_at_random(
    hunt: Hunt, threat: Patch, lattice: Tensor, queries: int, x: Tensor, aim: Aim, places: Tensor, content: Tensor
) -> Tensors:
    """Search without gradients: move the patch or flip some of its values, and keep whatever raises the score."""
    best = Best(places, content, x)
    for query in range(queries + 1):
        point, scores, *_ = _paint(hunt.attack_model, threat, 0, 0, x, aim, places, content)
        best.offer(scores, places, content, point)
        places, content, _ = best.kept
        if query % 4:
            flipped = hunt.random(*content.shape) < 1 / content[0].numel() + 0.2 * (1 - query / queries) ** 2
            content = threat.limits.from_unit_range(hunt.random(*content.shape).round()).where(flipped, content)
        else:
            places = lattice[(hunt.random(len(x)) * len(lattice)).long()]
    return best.kept[2], best.scores, *best.kept[:2]
