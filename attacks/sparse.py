"""The searches under ℓ0, where the hard part is to choose the pixels.

One gradient says little about a change as large as a pixel's whole range. So `_climb` chooses by an average of
gradients at noisy points, and `_swap` then tries exchanges and keeps those that the model confirms.
"""

from functools import partial

import torch
from torch import Tensor

from bench.attacks.aims import Aim, Best, luck_like
from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.hunt import Hunt, Leads
from bench.threats.regions import L0, as_images
from bench.threats.tensors import per_example, unit

_MEMORY = 0.8  # Each step keeps this share of the average gradient.
# A climb begins with this much noise in every value, and with this many times the pixels, each changed that much less.
# Both fade away over this share of its steps.
_NOISE, _WIDER, _FADING = 0.7, 3, 0.6
_SHARE_OF_STEPS_BY_LUCK = 0.3  # of those that take PGD's place
_MOST_LEADS = 9  # for one example
# A climb tries only the ends of the range, but in a table the worst value often lies inside it. Inputs with this few
# pixels therefore also get random guesses.
_MOST_PIXELS_GUESSED, _GUESSES_FOR_A_PIXEL, _MOST_GUESSES = 256, 24, 512
_SHRINKING = 0.7  # Each step of polishing is this share of the one before.
_MOST_SWAPPED = 0.2  # This is a share of the changed pixels.
_SHARE_BY_LUCK = 0.4  # These swaps try any pixel in any colour. The others follow the gradient to the range's ends.


def search(attack_model: AttackModel, threat: L0, x: Tensor, start: Tensor, aim: Aim) -> Tensor:
    """Climb, and then try pixels by pure luck, since training teaches a network to mislead gradients."""
    noise = luck_like(start)
    steps_by_luck = int(_SHARE_OF_STEPS_BY_LUCK * threat.steps)
    point, scores = _climb(attack_model, threat, threat.steps - steps_by_luck, x, aim, noise, _NOISE)
    best = Best(point)
    best.offer(scores, point)
    for attempt in range(2 * steps_by_luck):  # A try needs no backward pass, so two cost as much as one step.
        point = threat.linear_best(luck_like(noise + attempt) - 0.5, x)
        best.offer(aim.score(attack_model.logits(point)), point)
    return best.kept[0]


def find_breaks(hunt: Hunt, threat: L0) -> None:
    """Try each rival briefly, and spend more on those that come nearer to a break."""

    def climbed(leads: Leads, steps: int) -> Leads:
        def climb(x: Tensor, aim: Aim, *_: Tensor) -> Tensors:
            strength = per_example(hunt.random(len(x)).sqrt(), x)  # Models differ in how much noise suits them.
            point, scores = _climb(hunt.attack_model, threat, steps, x, aim, hunt.random(*x.shape), strength)
            return point, scores, point

        return hunt.follow(leads, climb, 2 * steps + 1, keep=_MOST_LEADS)

    def swapped(leads: Leads, steps: int) -> Leads:
        return hunt.follow(leads, partial(_swap, hunt, threat, steps), 2 * steps + 2)

    def polished(leads: Leads) -> Leads:
        return hunt.follow(leads, partial(_polish, hunt.attack_model, threat, 12), 2 * 12 + 1)

    def guess(x: Tensor, aim: Aim) -> Tensors:
        point = threat.random_point(x, hunt.generator)
        return point, aim.score(hunt.attack_model.logits(point)), point

    leads = climbed(hunt.each_rival(), 1)
    leads = hunt.merged(leads, climbed(leads, 8)).best(4)
    leads = hunt.merged(leads, climbed(leads.repeated(2), 16)).best(3)
    if (pixels := int(threat.largest_eps(hunt.x))) <= _MOST_PIXELS_GUESSED:
        guesses = hunt.any_rival().repeated(min(_GUESSES_FOR_A_PIXEL * pixels, _MOST_GUESSES))
        guesses = polished(hunt.follow(guesses, guess, 1, keep=4))
        leads = hunt.merged(leads, polished(swapped(guesses.best(1), 60))).best(3)
    swapped(hunt.blind(leads.best(1)), 1000)
    for reach in hunt.reaches(2):
        leads = hunt.merged(leads, climbed(hunt.near(leads, reach).repeated(2), 30)).best(3)
        leads = hunt.merged(leads, polished(swapped(hunt.near(leads.best(1), reach / 2), 80))).best(3)
        leads = hunt.merged(leads, climbed(hunt.near(leads, reach / 8).repeated(3), 30)).best(3)


def _climb(
    attack_model: AttackModel, threat: L0, steps: int, x: Tensor, aim: Aim, noise: Tensor, strength: float | Tensor
) -> Tensors:
    """Go again and again to the best point for the average gradient. Return the best point and its score.

    `noise` is uniform in [0, 1]. On a linear model, one step toward a rival is the best attack that there is.
    """
    low, high = threat.limits.reach(x)
    best, average, point = Best(x), torch.zeros_like(x), x
    for step in range(steps):
        if fading := max(0, 1 - (step + 1) / (_FADING * steps)):
            noise = noise.flatten(1).roll(step, 1).view(x.shape)  # This is as good as new noise, and cheaper.
            point = x.lerp(point, 1 / (1 + (_WIDER - 1) * fading)).lerp(low.lerp(high, noise), strength * fading)
        logits, gradient = attack_model.gradient(point, aim.gradient)
        if not fading:
            best.offer(aim.score(logits), point)
        average.lerp_(unit(gradient.nan_to_num(0.0)), 1 - _MEMORY)
        next_fading = max(0, 1 - (step + 2) / (_FADING * steps))
        point = threat.scaled(1 + (_WIDER - 1) * next_fading).linear_best(average, x)
    best.offer(aim.score(attack_model.logits(point)), point)
    return best.kept[0], best.scores


def _polish(attack_model: AttackModel, threat: L0, steps: int, x: Tensor, aim: Aim, point: Tensor) -> Tensors:
    """Keep the choice of pixels, and improve their values by ever smaller steps."""
    changed = as_images(point != x).any(1, keepdim=True)
    low, high = threat.limits.reach(x)
    best = Best(point)
    for step in range(steps):
        logits, gradient = attack_model.gradient(point, aim.gradient)
        best.offer(aim.score(logits), point)
        move = (as_images(threat.direction(gradient)) * changed).reshape(x.shape)
        point = point.add(move, alpha=threat.step * _SHRINKING**step).clamp(low, high)
    best.offer(aim.score(attack_model.logits(point)), point)
    return best.kept[0], best.scores, best.kept[0]


def _swap(hunt: Hunt, threat: L0, steps: int, x: Tensor, aim: Aim, point: Tensor) -> Tensors:
    """Give up a few random pixels for promising ones, and keep whatever raises the score.

    Where gradients show nothing, this is a random search like Sparse-RS (Croce et al. 2022).
    """
    low, high = threat.limits.reach(x)
    best = Best(point, x)
    for step in range(steps + 1):
        logits, gradient = hunt.attack_model.gradient(point, aim.gradient)
        best.offer(aim.score(logits), point, unit(gradient.nan_to_num(0.0)))
        point, gradient = best.kept

        changed = as_images(point != x).any(1, keepdim=True)
        luck = hunt.random(*changed.shape)
        unluckiest = (luck + ~changed).flatten(1).amin(1)
        kept = changed & (luck > per_example(unluckiest.clamp_min(_MOST_SWAPPED * (1 - step / steps)), luck))

        colours = hunt.random(*x.shape)
        by_luck = per_example(hunt.random(len(x)) < _SHARE_BY_LUCK, x)
        gradient = gradient * ~by_luck + 1e-6 * (hunt.random(*x.shape) - 0.5)  # Where it is zero, luck decides.
        content = high.where(gradient > 0, low)
        worth = as_images((content - x) * gradient).sum(1, keepdim=True) * hunt.random(*changed.shape).square()
        region = threat.region(worth.masked_fill(kept, torch.inf))
        content = low.lerp(high, colours).where(by_luck, content)
        point = as_images(point).where(kept, as_images(content)).where(region, as_images(x)).reshape(x.shape)
    return best.kept[0], best.scores, best.kept[0]
