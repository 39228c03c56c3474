import importlib
import random
import re
import shlex
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bench
from bench.cli.main import main
from bench.records.divergence import read_divergence
from bench.records.run import Run
from bench.threats import make_threat
from tests.sweep.helpers import run_in_this_process
from tests.training import oracles
from tests.training.helpers import QUICK, QUICK_FLAGS, batch, interrupt, network, stepper_for, take_step, weights
from tests.training.oracles import flat

PAGE = (Path(__file__).parents[2] / "docs/own.md").read_text(encoding="utf-8")
TINY = QUICK | {"arch": "fc-a"}
THREAT = ("l2", 128 / 255, 15 / 255, 3)


@pytest.fixture(autouse=True)
def manual(tmp_path, monkeypatch, no_plots):
    """The manual's files, in the working folder."""
    monkeypatch.chdir(tmp_path)
    mine, _, _, recipe, sam, gat = re.findall("```python\n(.*?)```", PAGE, re.DOTALL)
    for name, code in [("mine", mine), ("recipe", recipe), ("sam", sam), ("gat", gat)]:
        Path(f"{name}.py").write_text(code, encoding="utf-8")


def move(model, by):
    nn.utils.vector_to_parameters(flat(model.parameters()) + by, model.parameters())


def pairing(model, x, x_adv, y):
    rows = zip(model(x), model(x_adv), y, strict=True)
    return torch.stack([oracles.cross_entropy(b, k) + 0.3 * ((a - b) ** 2).mean() for a, b, k in rows])


def test_the_manuals_loss_runs_under_engm_and_awp():
    command = re.search("```sh\n(.*?)```", PAGE, re.DOTALL)[1]
    assert main([*command.split()[1:], *QUICK_FLAGS]) == 0
    assert Run(Path("runs/digits-pairing_share0.3-engm-l2-seed0")).history()[-1]["mean_weight"] < 1

    model, twin, (x, y) = network(), network(), batch()
    seen = take_step(stepper_for(model, method="mine.py:pairing:share=0.3", outer="engm", awp_gamma=0.05), 0)
    x_adv = oracles.pgd(twin, x, make_threat(*THREAT).start(x, torch.Generator().manual_seed(0)), y, *THREAT)
    move(twin, flat(oracles.awp_shifts(twin, pairing(twin, x, x_adv, y).mean(), 0.05)))
    torch.testing.assert_close(seen.norms, oracles.example_norms(twin, pairing(twin, x, x_adv, y)), rtol=1e-4, atol=0)


def test_the_manuals_sweep_ends_with_verdicts_and_a_run_that_loads(monkeypatch):
    run_in_this_process(monkeypatch)
    sweep = re.search("```toml\n(.*?)```", PAGE, re.DOTALL)[1]
    shorter = sweep.replace("epochs = 12", "epochs = 1\narch = 'fc-a'\nsteps = 1").replace('"fast"', '"pgd"')
    Path("mine.toml").write_text(shorter)
    assert main(["sweep", "mine.toml", "--workers", "1"]) == 0
    (comparison,) = bench.compare("runs/mine/*trades*", "runs/mine/*share0.3*").comparisons
    assert "share=0.3" in comparison.name and not comparison.verdict.startswith("no verdict")
    model = bench.load(re.search(r'bench\.load\("(.*?)"', PAGE)[1])
    assert model(torch.rand(2, 1, 8, 8)).shape == (2, 10) and not model.training


def test_the_manuals_sam_takes_the_gradient_uphill_and_the_statistics_where_it_stands():
    model, twin, (x, y) = network(batch_norm=True), network(batch_norm=True), batch()
    take_step(stepper_for(model, method="natural", outer="sam.py:sam:rho=0.5", lr=0.1, weight_decay=0), 0)
    slope = oracles.example_gradients(twin, oracles.at(twin, x, x, y)).mean(0)
    uphill = deepcopy(twin)
    move(uphill, 0.5 * slope / slope.norm())
    move(twin, -0.1 * oracles.example_gradients(uphill, oracles.at(uphill, x, x, y)).mean(0))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_the_manuals_gat_learns(norm):
    given = {"method": "gat.py:loss", "inner": "gat.py:attack", "norm": norm, "epochs": 4, "arch": "fc-a"}
    run = bench.train(device="cpu", **given)
    assert run.folder.name == f"digits-loss-attack-msgd-{norm}-seed0"
    assert run.history[-1]["val_robust"] > 35


def test_an_own_attacks_points_are_what_the_loss_gets():
    model, twin, (x, y) = network(), network(), batch()
    seen = take_step(stepper_for(model, inner="mine.py:fgsm", norm="linf", eps=0.1), 0)
    x_adv = oracles.pgd(twin, x, 0 * x, y, "linf", 0.1, 0.1, 1)
    torch.testing.assert_close(seen.losses, oracles.at(twin, x, x_adv, y))


def test_a_function_its_name_and_a_dotted_key_train_the_same_weights(monkeypatch):
    monkeypatch.syspath_prepend(Path("mine.py").rename("passed_loss.py").resolve().parent)
    Path("run.toml").write_text('method = "passed_loss.py:pairing"\n"method.share" = 0.3')
    bench.train("passed", **TINY, method=partial(importlib.import_module("passed_loss").pairing, share=0.3))
    bench.train("dotted", **TINY, config="run.toml")
    bench.train("other", **TINY, method="passed_loss.py:pairing")
    command = shlex.split(Run(Path("passed")).config().command)
    assert main([*command[1:], "--out", "again", "--device", "cpu"]) == 0
    passed, dotted, again, other = (
        flat(weights(Path(name)).values()) for name in ("passed", "dotted", "again", "other")
    )
    assert torch.equal(passed, dotted) and torch.equal(passed, again) and not torch.equal(passed, other)
    with pytest.raises(bench.UsageError, match=r"share=0\.3 there and .*share=0\.1 here"):
        bench.train("dotted", **TINY, method="passed_loss.py:pairing:share=0.1")


def test_a_closure_over_another_value_is_another_method():
    def scaled(by):
        return lambda model, x, x_adv, y: by * F.cross_entropy(model(x_adv), y, reduction="none")

    assert bench.train("run", **TINY, method=scaled(1)).history == bench.train("run", **TINY, method=scaled(1)).history
    with pytest.raises(bench.UsageError, match="has changed"):
        bench.train("run", **TINY, method=scaled(2))


def test_the_context_tells_where_the_run_is():
    seen = []

    def loss(model, x, x_adv, y, context):
        seen.append((context, x, torch.rand((), generator=context.generator).item()))
        return F.cross_entropy(model(x_adv), y, reduction="none")

    bench.train("run", **TINY, method=loss, awp_gamma=0.01, eps=0.25, augment="none")
    contexts, inputs, draws = zip(*seen[::2], strict=True)
    assert [(c.epoch, c.progress, c.repeat) for c in contexts] == [(1 + n // 3, n / 6, False) for n in range(6)]
    assert [(c.repeat, draw) for c, _, draw in seen[1::2]] == [(True, draw) for draw in draws]
    assert len(set(draws)) == 6
    assert (contexts[0].threat.eps, contexts[0].examples, contexts[0].classes) == (0.25, 72, 10)
    first, second = (torch.cat(inputs[e])[torch.cat([c.indices for c in contexts[e]]).argsort()] for e in np.s_[:3, 3:])
    assert torch.equal(first, second)


def remembering(model, x, x_adv, y, *, context):
    """Weighs each example by its past losses, and draws from every global generator."""
    losses = F.cross_entropy(model(x_adv), y, reduction="none")
    past = context.state.setdefault("past", torch.ones(context.examples))
    context.state["calls"] = context.state.get("calls", 0) + 1
    past[context.indices] += losses.detach()
    return losses * (1 / past[context.indices] + 1 / context.state["calls"] + np.random.rand() * random.random())


def test_state_and_random_draws_survive_a_resume(monkeypatch):
    bench.train("whole", **TINY, method=remembering)
    interrupt(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        bench.train("broken", **TINY, method=remembering)
    bench.train("broken", **TINY, method=remembering)
    torch.testing.assert_close(weights(Path("broken")), weights(Path("whole")), rtol=0, atol=0)


def test_the_manuals_augmentation_optimiser_and_schedule_learn_and_resume(monkeypatch):
    given = {"augment": "flip,recipe.py:blend", "optimizer": "recipe.py:lion", "schedule": "recipe.py:plateau"}
    given = TINY | given | {"augment.most": 0.2, "lr": 0.01, "outer": "engm"}
    history = bench.train("whole", **given).history
    assert history[1]["loss"] < history[0]["loss"]
    interrupt(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        bench.train("broken", **given)
    bench.train("broken", **given)
    torch.testing.assert_close(weights(Path("broken")), weights(Path("whole")), rtol=0, atol=0)
    Path("recipe.py").write_text(Path("recipe.py").read_text().replace("roll(1", "roll(2"))
    with pytest.raises(bench.UsageError, match="changed"):
        bench.train("broken", **given)


class Counting(torch.optim.Optimizer):
    """Keeps numbers in its groups and its state, and tensors of another shape than the weights."""

    def step(self):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for weight in group["params"]:
                state = self.state[weight]
                state["total"] = state.get("total", 0) + weight.grad.norm()
                state["past"] = [*state.get("past", []), 1]
                weight.data -= group["lr"] * weight.grad / (state["total"] * group["calls"] * len(state["past"]))


def counting(model, *, lr):
    first, *rest = model.parameters()
    return Counting([{"params": [first], "lr": 3 * lr}, {"params": rest}], {"lr": lr})


def test_whatever_an_own_optimiser_keeps_survives_a_resume(monkeypatch):
    bench.train("whole", **TINY, optimizer=counting)
    interrupt(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        bench.train("broken", **TINY, optimizer=counting)
    bench.train("broken", **TINY, optimizer=counting)
    torch.testing.assert_close(weights(Path("broken")), weights(Path("whole")), rtol=0, atol=0)


LOSS, ATTACK, OUTER = "def f(model, x, x_adv, y", "def f(model, x, y, threat):\n ", "def f(model, losses):\n "


@pytest.mark.parametrize(
    ("flag", "source", "status", "message"),
    [
        ("method", "def f(model, x, y): pass", 2, r"bad\.py, line 2\) must take \(model, x, x_adv, y\)"),
        ("method", LOSS + "): return model(x).mean()", 2, r'line 2\).*gave shape \(\). Use reduction="none"'),
        ("method", LOSS + "): return model(x).sum(1).detach()", 2, r"line 2\) have no gradient"),
        ("method", LOSS + "): return model(x).sum(1) * torch.nan", 1, r"finite at step 1.*bad\.py, line 2"),
        ("method", LOSS + "):\n return model(x) @ x", 1, r"bad\.py, line 3, with RuntimeError"),
        ("method", LOSS + ", *, share): pass", 2, r"needs a value for share, as in bad\.py:f:share=1"),
        ("method", LOSS + ", context):\n context.state['m'] = iter(y)\n return model(x).sum(1)", 2, "'m' \\(\\w+\\)"),
        ("inner", ATTACK + "return x[0]", 2, r"line 2\) must return one point per example, 32×1×8×8"),
        ("inner", ATTACK + "return x / 0", 1, r"line 2\) returned points that are NaN"),
        ("inner", ATTACK + "return threat.epsilon", 1, r"bad\.py, line 3, with AttributeError"),
        ("augment", "def f(x, y): return x", 2, r"line 2\) must return x and y"),
        ("augment", "def f(x, y): return x, y / 2", 2, r"32×10 probabilities"),
        ("augment", "def f(x, y): return x, torch.ones(len(y), 10)", 2, r"add up to one"),
        ("augment", "def f(x, y): return x - 0.5, y", 2, r"outside \[0, 1\]"),
        ("optimizer", "def f(model, *, lr): pass", 2, r"line 2\) must return a torch optimiser"),
        ("schedule", "def f(progress): return -1", 2, r"line 2\) must return a number"),
        ("outer", OUTER + "return losses().mean()", 2, r"line 2\) must leave gradients"),
        ("outer", OUTER + "losses().backward()", 1, r"bad\.py, line 3, with RuntimeError"),
    ],
)
def test_a_faulty_plugin_gives_one_message_with_its_file_and_line(capsys, flag, source, status, message):
    Path("bad.py").write_text("import torch\n" + source)
    assert main(["train", *QUICK_FLAGS, "--arch", "fc-a", f"--{flag}", "bad.py:f"]) == status
    printed = capsys.readouterr().err
    assert re.search(message, printed.splitlines()[-1]) and "Traceback" not in printed


@pytest.mark.parametrize(
    "given", [{"method": "mine.py:pairing:shar=1"}, {"method": "mine.py:pairing", "method.shar": 1}]
)
def test_a_misspelt_parameter_is_refused(given):
    with pytest.raises(bench.UsageError, match=r"no parameter 'shar'.*mean share"):
        bench.train("run", **TINY | given)
    assert not Path("run").exists()


def test_a_run_that_failed_before_its_first_epoch_takes_the_mended_code():
    Path("bad.py").write_text(LOSS + "): return 1 / 0")
    with pytest.raises(bench.RunError):
        bench.train("run", **TINY, method="bad.py:f")
    assert read_divergence(Path("run")).cause == "The network or a plug-in failed."
    Path("bad.py").write_text(LOSS + "): return model(x).square().mean(1)")
    assert len(bench.train("run", **TINY, method="bad.py:f").history) == 2
    assert not read_divergence(Path("run"))
