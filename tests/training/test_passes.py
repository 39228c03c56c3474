import pytest
import torch
from torch.nn import functional as F

import bench
from bench.methods import METHODS
from tests.training.helpers import QUICK, batch, network, stepper_for, take_step


def fgsm_with_a_look(model, x, y, threat):
    with torch.no_grad():
        model(x[:2])
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
    return threat.project(x.detach() + threat.eps * threat.direction(gradient), x.detach())


def twice(model, losses):
    torch.autograd.grad(losses().mean(), list(model.parameters()))
    losses().mean().backward()


@pytest.mark.parametrize(
    "given",
    [
        *({"method": method} for method in METHODS),
        {"method": "trades", "outer": "engm", "inner": "quick"},
        {"outer": "engm-fast", "norm": "l2,linf", "eps_warmup": 0.5},
        {"inner": fgsm_with_a_look, "outer": twice},
    ],
)
def test_the_count_is_what_the_last_layer_sees_whether_or_not_attacks_run_on_a_copy(given):
    seen = []

    def watch(layer, inputs, logits):
        seen.append(len(logits))
        if logits.requires_grad:
            logits.register_hook(lambda gradient: seen.append(len(gradient)))

    plain, tuned = (stepper_for(network(), plain=plain, **given) for plain in (True, False))
    plain.model[-1].register_forward_hook(watch)
    for stepper in (plain, tuned):
        take_step(stepper, 0)
        take_step(stepper, 1)
        stepper.train_curriculum(lambda: [batch()], 2)
    assert plain.passes == tuned.passes == sum(seen) > 0


def test_the_history_has_each_epochs_passes_without_validation(tmp_path, no_plots):
    history = bench.train(tmp_path, **QUICK, arch="fc-a", method="trades").history
    clean_look, attack, two_views = 1, 2 * QUICK["steps"], 4
    assert [entry["passes"] for entry in history] == [72 * (clean_look + attack + two_views)] * 2
