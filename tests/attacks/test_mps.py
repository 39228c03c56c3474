"""No Mac runs these tests, so they watch the CPU's operations for those that MPS refuses."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.attacks.attack_model import AttackModel
from bench.attacks.fast import fast_attack
from bench.attacks.smallest import smallest_breaks
from bench.attacks.verifier import Verifier
from tests.attacks.specimens import examples, generator, linear, threat


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        dtypes = {leaf.dtype for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)}
        assert torch.float64 not in dtypes, operation
        assert "scatter_reduce" not in str(operation) or arguments[0].is_floating_point(), operation
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_the_attacks_need_no_fp64_and_no_integer_scatter_reduce(norm, monkeypatch):
    model, ball = linear(4), threat(norm)
    x, y = examples(model, 16)
    # These two do their fp64 on the CPU.
    monkeypatch.setattr(type(ball), "contains", lambda self, point, x: torch.ones(len(x), dtype=torch.bool))
    monkeypatch.setattr(type(ball), "largest_eps", lambda self, x: 1.0)
    with LikeMps():
        assert fast_attack(AttackModel(model), Verifier(model), ball, x, y, generator()).broken.any()
        points = smallest_breaks(AttackModel(model), Verifier(model), ball, x, y)
    assert (model(points).argmax(1) != y).all()
