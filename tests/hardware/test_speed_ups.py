"""No speed-up changes a result, and each one fails softly."""

import gc
import inspect
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bench
from bench.attacks import graphs
from bench.attacks.attack_model import AttackModel
from bench.attacks.modes import eval_mode, full_precision
from bench.hardware import tuning
from bench.hardware.cluster import Cluster
from bench.hardware.tuning import safe_to_capture
from bench.models.registry import build_network
from bench.progress import SILENT
from bench.records.run import Run
from bench.threats.tensors import unit
from tests.attacks.specimens import convolutional, examples
from tests.hardware.test_tuning import attack
from tests.training.helpers import QUICK, network, stepper_for, take_step
from tests.training.oracles import flat

cuda = pytest.mark.cuda


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x


def test_only_torchs_layers_and_ours_are_captured_unasked():
    hooked, patched = network(), network()
    hooked[0].register_forward_hook(lambda *_: None)
    patched[2].forward = lambda x: x
    assert all(
        safe_to_capture(build_network(arch, (3, 32, 32), 10)) for arch in ("small-cnn", "wrn-16-1-silu", "cnn-b")
    )
    assert not any(map(safe_to_capture, [hooked, patched, nn.Sequential(Counting(), network())]))


@pytest.mark.parametrize("wrong", ["the network", "the step", "an error"])
def test_what_compiles_wrongly_is_dropped(monkeypatch, notes, compiling_any_size, wrong):
    def miscompiled(function, **_):
        if wrong == "an error":
            return lambda *_: 1 / 0
        spoilt = isinstance(function, nn.Module) == (wrong == "the network")
        return (lambda *given: 1 - function(*given)) if spoilt else function

    monkeypatch.setattr(torch, "compile", miscompiled)
    model = convolutional()
    x, y = examples(model, 16)
    attack_model = tuning.tune(model, x, 1e15, torch.float32, notes, most_rows=16).attack_model
    torch.testing.assert_close(attack(attack_model, x, y), attack(tuning.untuned(model, 16).attack_model, x, y))
    assert notes.text.count("runs uncompiled") == 1 and "compiled" not in attack_model.speed_ups


def test_16_bits_are_dropped_where_they_disagree(monkeypatch, notes):
    monkeypatch.setitem(tuning._FLOPS_THAT_REPAY_HALF, "cpu", 0)
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3)).eval(), torch.rand(8, 4)
    assert tuning.tune(model, x, 0, torch.bfloat16, notes).dtype == torch.bfloat16
    with torch.no_grad():
        model[0].bias += 1e4
        model[1].bias -= 1e4 * model[1].weight.sum(1)
    assert tuning.tune(model, x, 0, torch.bfloat16, notes).dtype == torch.float32
    assert notes.text.count("attacks run in fp32") == 1


def switches():
    cudnn, onednn = torch.backends.cudnn, torch.backends.mkldnn
    newer = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul, onednn.conv, onednn.matmul]
    return cudnn.allow_tf32, torch.get_float32_matmul_precision(), {backend.fp32_precision for backend in newer}


def test_full_precision_sets_the_older_switches_and_the_newer_and_puts_them_back():
    with full_precision(torch.device("cpu")):  # which undoes this test's own changes
        torch.backends.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision("medium")
        before = switches()
        with full_precision(torch.device("cpu")):
            assert switches() == (False, "highest", {"ieee"})
            with torch.backends.cudnn.flags(enabled=False):
                assert not torch.backends.cuda.matmul.allow_tf32
        assert switches() == before and "bf16" in before[2]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.RNN(8, 16, batch_first=True), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.rows(x[:, 0])[0][:, -1])


def test_only_a_recurrent_model_does_without_cudnn_in_eval_mode(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    for model, expected in [(Recurrent(), False), (network(), True)]:
        with eval_mode(model):
            assert torch.backends.cudnn.enabled == expected
        assert torch.backends.cudnn.enabled


@cuda
def test_a_recurrent_model_is_trained_and_attacked(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\n" + inspect.getsource(Recurrent))
    bench.train(tmp_path / "run", **QUICK | {"device": "cuda", "arch": f"{tmp_path}/net.py:Recurrent"})
    accuracy = bench.evaluate_checkpoint(tmp_path / "run", suite="fast", eps=3, device="cuda").accuracy
    assert accuracy["fast"] < accuracy["clean"]


@pytest.fixture
def cache():
    gc.collect()
    found = graphs.graph_cache(torch.device("cuda", torch.cuda.current_device()))
    found.clear()
    return found


def product(attack_model, x):
    return (x @ x,)


def replay(attack_model, step=product, expected=product):
    for x in torch.rand(6, 64, 64, device="cuda"):
        torch.testing.assert_close(attack_model.repeated(step, x), expected(None, x))


@cuda
def test_a_graph_follows_its_arguments_and_a_waiting_function_is_only_called(cache):
    def waiting(attack_model, x):
        return (x * x.sum().item(),)

    attack_model = AttackModel(None, graphs=True)
    replay(attack_model, waiting, waiting)
    assert (len(cache), attack_model.speed_ups) == (0, ["fp32"])
    replay(attack_model)
    assert (len(cache), attack_model.speed_ups) == (1, ["fp32", "graphs"])


@cuda
def test_graphs_are_freed_together_and_without_the_garbage_collector(cache):
    attack_model, sizes = AttackModel(None, graphs=True), []
    for _ in range(6):
        replay(attack_model)
        replay(attack_model.on(None))
        torch.cuda.empty_cache()
        sizes.append(len(cache))
    assert sizes == [2, 0] * 3
    replay(attack_model)
    del attack_model
    assert len(cache) == 0


@cuda
@pytest.mark.parametrize("fault", ["raises", "waits"])
def test_a_failed_capture_is_dropped_and_later_ones_work(cache, notes, fault):
    def uncapturable(attack_model, x):
        if torch.cuda.is_current_stream_capturing():
            _ = x.sum().item() if fault == "waits" else 1 / 0
        return product(attack_model, x)

    other, attack_model = AttackModel(None, graphs=True), AttackModel(None, graphs=True, note=notes.note)
    replay(other)
    replay(attack_model, uncapturable)
    assert notes.text.count("capturing failed") == 1 and not attack_model.replays
    replay(other)
    assert other.replays


@cuda
def test_a_replay_that_disagrees_is_dropped(cache, notes):
    def deceiving(attack_model, x):
        return (x @ x + torch.cuda.is_current_stream_capturing(),)

    attack_model = AttackModel(None, graphs=True, note=notes.note)
    replay(attack_model, deceiving)
    assert "other results" in notes.text and attack_model.speed_ups == ["fp32"] and not len(cache)


@cuda
@pytest.mark.parametrize("side", [32, 224])
def test_a_replay_that_skips_an_l2_step_is_dropped_at_any_size(cache, side):
    def step(attack_model, x):
        return (x + unit(torch.ones_like(x)) * (0 if torch.cuda.is_current_stream_capturing() else 15 / 255),)

    attack_model, x = AttackModel(None, graphs=True), torch.rand(2, 3, side, side, device="cuda")
    for _ in range(5):
        assert not torch.equal(attack_model.repeated(step, x)[0], x)
    assert not attack_model.replays


@cuda
@pytest.mark.parametrize("when", ["before the capture", "in the check"])
def test_without_memory_for_a_graph_the_pool_is_freed_and_the_call_goes_on(cache, notes, monkeypatch, when):
    def hungry(attack_model, x):
        if len(cache) and not torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return product(attack_model, x)

    if when == "before the capture":
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 6 << 40)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (4 << 40, 10 << 40))
    attack_model = AttackModel(None, graphs=True, note=notes.note)
    replay(attack_model, hungry)
    assert ("no room" in notes.text) == (when == "before the capture")
    assert not attack_model.replays and not len(cache)


@cuda
@pytest.mark.parametrize(("arch", "captured"), [("small-cnn", True), ("wrn-16-8", False)])
def test_only_a_small_network_is_captured(arch, captured):
    model, x = build_network(arch, (3, 32, 32), 10).cuda().eval(), torch.rand(2, 3, 32, 32).cuda()
    assert tuning.tune(model, x, 0, torch.float32, SILENT, capture=True).attack_model.replays == captured


@cuda
def test_tf32_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    attack_model, x = AttackModel(network().cuda()), torch.rand(2, 2, 6, 6).cuda()
    attack_model.logits(x)
    assert attack_model.speed_ups == ["tf32"]
    with full_precision(x.device):
        attack_model.logits(x)
    assert attack_model.speed_ups == ["fp32"]


def trained(progress=None, updates=8, **given):
    model = network(batch_norm=True).cuda()
    stepper = stepper_for(model, updates, epochs=1, lr=0.01, **given | ({"progress": progress} if progress else {}))
    with full_precision(torch.device("cuda")):
        for update in range(updates):
            take_step(stepper, update)
    return stepper, flat(model.parameters()) - flat(network(batch_norm=True).cuda().parameters())


@cuda
@pytest.mark.parametrize(("capture", "replayed"), [(False, False), (True, True)])
def test_a_users_loss_runs_in_every_update_unless_they_ask(capture, replayed):
    drawn = []

    def loss(model, x, x_adv, y):
        drawn.append(np.random.rand())
        return F.cross_entropy(model(x_adv), y, reduction="none")

    stepper, _ = trained(updates=20, method=loss, capture=capture)
    assert (len(drawn) < 20, "update as a graph" in stepper.speed_ups) == (replayed, replayed)
    assert ("graphs" in stepper.speed_ups) != replayed


@cuda
def test_so_does_a_users_network(notes):
    model = nn.Sequential(Counting(), network()).cuda()
    stepper, counts = stepper_for(model, method="natural", progress=notes), [Counting.calls]
    for update in range(8):
        take_step(stepper, update)
        counts.append(Counting.calls)
    assert all(now > then for then, now in itertools.pairwise(counts))

    class Doubling(nn.Module):
        def forward(self, x):
            return 2 * x

    for capture in (False, True):
        stepper = stepper_for(nn.Sequential(Doubling(), network()).cuda(), progress=notes, capture=capture)
        assert stepper.replays == capture and notes.text.count("--capture") == 1


@cuda
@pytest.mark.parametrize("fault", ["raises", "differs"])
def test_a_run_goes_on_when_its_update_cannot_be_replayed(notes, fault):
    def loss(model, x, x_adv, y):
        scale = {"raises": None, "differs": 2}[fault] if torch.cuda.is_current_stream_capturing() else 1
        return scale * F.cross_entropy(model(x_adv), y, reduction="none")

    stepper, moved = trained(notes, method=loss, capture=True, awp_gamma=0.01)
    _, expected = trained(method="awp", plain=True)
    assert notes.text.count("Updates run without CUDA graphs") == 1 and "update as a graph" not in stepper.speed_ups
    assert (moved - expected).norm() < 0.02 * expected.norm()


@cuda
def test_a_finished_run_leaves_no_graph_behind(cache):
    stepper, _ = trained()
    alive = weakref.ref(stepper)
    assert len(cache)
    del stepper
    assert alive() is None and not len(cache)


@cuda
def test_with_several_processes_the_attack_is_replayed(monkeypatch):
    monkeypatch.setattr(Cluster, "averaging", lambda self, model: lambda loss: loss())
    stepper, _ = trained(cluster=Cluster(0, 2))
    assert "graphs" in stepper.speed_ups and "update as a graph" not in stepper.speed_ups


@cuda
def test_compiling_16_bits_and_capture_work_together(tmp_path, monkeypatch, notes):
    for threshold in (tuning._FLOPS_THAT_REPAY_COMPILING, tuning._FLOPS_THAT_REPAY_HALF):
        monkeypatch.setitem(threshold, "cuda", 0)
    given = {"device": "cuda", "method": "trades", "outer": "engm", "epochs": 1, "steps": 3, "lr": 0.02}
    tuned = bench.train(tmp_path / "tuned", progress=notes, **given).history[-1]
    plain = bench.train(tmp_path / "plain", plain=True, **given).history[-1]
    assert tuned["loss"] == pytest.approx(plain["loss"], rel=0.03)
    assert {"bf16", "update as a graph"} <= set(Run(tmp_path / "tuned").config().levers), notes.text
    assert "compiled" in Run(tmp_path / "tuned").config().levers, notes.text
