"""The searches under the spatial threat. They try poses and use no gradients, which do badly here."""

import torch
from torch import Tensor

from bench.attacks.aims import Aim, Best, luck_from
from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.hunt import Hunt, Leads
from bench.threats.poses import POSES, coordinates, grid
from bench.threats.spatial import Spatial

# Each grid takes every so manyth angle and shift. The last is the 31 × 5 × 5 of Engstrom et al. (2019).
_COARSE_GRIDS, _AUTHORS_GRID = ((60, 12), (30, 6), (10, 6)), (2, 3)
_POSES_REFINED, _REFINEMENTS = 3, 3
_NEAR = 0.5


def search(attack_model: AttackModel, threat: Spatial, x: Tensor, start: Tensor, aim: Aim) -> Tensor:
    """Return the worst of some random poses, on which the threat's authors train."""
    best = Best(x)
    for poses in (luck_from(start, threat.steps) * POSES).long().unbind(1):
        point = threat.posed(x, poses)
        best.offer(aim.score(attack_model.logits(point)), point)
    return best.kept[0]


def find_breaks(hunt: Hunt, threat: Spatial) -> None:
    """Try the authors' grid from coarse to fine, and then the neighbours of poses that came near to a break.

    Most examples that fall do so at an extreme pose, so those come first. The deep search tries the whole lattice.
    """
    places = coordinates(torch.arange(POSES, device=hunt.x.device))
    tried = torch.zeros(len(hunt.x), POSES, dtype=torch.bool, device=hunt.x.device)

    def pose(x: Tensor, aim: Aim, poses: Tensor) -> Tensors:
        point = threat.posed(x, poses)
        return point, aim.score(hunt.attack_model.logits(point)), poses

    def try_poses(leads: Leads, wanted: Tensor) -> Leads:
        """`wanted` marks the poses for each example. Return the best leads, with those that there were."""
        poses, examples = (wanted & ~tried & hunt.standing[:, None]).T.nonzero().unbind(1)
        tried.logical_or_(wanted)
        new = Leads(examples, torch.full_like(examples, -1), hunt.clean_scores[examples], (poses,))
        return hunt.merged(leads, hunt.follow(new, pose, 1, keep=_POSES_REFINED)).best(_POSES_REFINED)

    def refined(leads: Leads) -> Leads:
        for _ in range(_REFINEMENTS):
            near = hunt.near(leads, _NEAR)
            wanted = torch.zeros_like(tried)
            for example, best in zip(near.examples.tolist(), near.state[0].tolist(), strict=True):
                wanted[example] |= (places - places[best]).abs().amax(1) <= 1
            leads = try_poses(leads, wanted)
        return leads

    leads = hunt.any_rival()[:0]
    leads = leads.with_state(leads.examples)
    for spacing in (*_COARSE_GRIDS, _AUTHORS_GRID):
        leads = try_poses(leads, grid(*spacing, hunt.x.device))
    leads = refined(leads)
    if hunt.budget:
        for spacing in ((2, 1), (1, 1)):
            leads = try_poses(leads, grid(*spacing, hunt.x.device))
