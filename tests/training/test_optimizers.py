"""Optimisers from other libraries, and which weights Muon takes."""

from copy import deepcopy

import pytest
import timm
import timm.scheduler
import torch
from timm.optim import create_optimizer_v2
from torch import nn

import bench
from bench.training.feed import Feed
from bench.training.settings import train_settings
from tests.training import oracles
from tests.training.helpers import CLASSES, QUICK, batch, interrupt, network, stepper_for, take_step, weights
from tests.training.oracles import flat


def transformer(kind):
    sizes = {"img_size": 8, "patch_size": 2, "in_chans": 2, "num_classes": CLASSES, "embed_dim": 8}
    if kind == "swin":
        return timm.models.SwinTransformer(**sizes, depths=(2,), num_heads=(2,), window_size=2)
    return timm.models.VisionTransformer(**sizes, depth=2, num_heads=2)


def update_on_small_images(stepper):
    return stepper(*batch(shape=(2, 8, 8)), 0, torch.Generator())


@pytest.mark.parametrize("applied_already", [False, True])
def test_timms_layer_decay_gives_the_update_that_timms_scheduler_gives(applied_already):
    def layered(model, *, lr):
        optimizer = create_optimizer_v2(model, "sgd", lr=lr, layer_decay=0.5)
        if applied_already:
            timm.scheduler.StepLRScheduler(optimizer, decay_t=100).step(0)
        return optimizer

    model, (x, y) = transformer("vit"), batch(shape=(2, 8, 8))
    twin = deepcopy(model)
    update_on_small_images(stepper_for(model, shape=(2, 8, 8), method="natural", optimizer=layered, lr=0.5, plain=True))
    theirs = create_optimizer_v2(twin, "sgd", lr=0.5, layer_decay=0.5)
    timm.scheduler.StepLRScheduler(theirs, decay_t=100).step(0)
    oracles.at(twin, x, x, y).mean().backward()
    theirs.step()
    assert len({group["lr"] for group in theirs.param_groups}) > 2
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_muon_takes_only_the_matrices_inside_a_transformers_blocks(kind):
    model = transformer(kind)
    orthogonal, *_ = stepper_for(model, shape=(2, 8, 8), optimizer="muon", plain=True).optimizer.param_groups
    taken = {name for name, weight in model.named_parameters() if weight in set(orthogonal["params"])}
    assert taken == {
        f"{name}.weight" for name, layer in model.named_modules() if "blocks" in name and isinstance(layer, nn.Linear)
    }


class LookAhead(torch.optim.SGD):
    """Like SAM, it moves the weights before it calls the closure."""

    def step(self, closure=None):
        first = self.param_groups[0]["params"][0]
        first.data += 0.1
        closure()
        first.data -= 0.1
        super().step()


@pytest.mark.parametrize(
    "make",
    [
        lambda model, lr: torch.optim.LBFGS(model.parameters(), lr, max_iter=3, line_search_fn="strong_wolfe"),
        lambda model, lr: LookAhead(model.parameters(), lr),
    ],
)
def test_an_optimiser_with_a_closure_steps_as_in_a_plain_loop(make):
    model, twin, (x, y) = network(batch_norm=True), network(batch_norm=True), batch()
    take_step(stepper_for(model, method="natural", optimizer=make, lr=0.1), 0)

    def closure():
        twin.zero_grad()
        loss = oracles.at(twin, x, x, y).mean()
        loss.backward()
        return loss

    make(twin, 0.1).step(closure)
    torch.testing.assert_close(flat(model.parameters()), flat(twin.parameters()), atol=1e-3, rtol=1e-3)
    assert model[1].num_batches_tracked == 1


def test_an_ordinary_optimiser_makes_no_further_pass_for_its_closure():
    stepper = stepper_for(network(), method="natural", optimizer=lambda model: torch.optim.Adam(model.parameters()))
    take_step(stepper, 0)
    assert stepper.passes == 2 * 6


class Shifted(torch.optim.SGD):
    """Like a schedule-free optimiser, it holds other weights in eval mode, and refuses to step there."""

    training = True

    def train(self, training=True):
        if training != self.training:
            for weight in self.state:
                weight.data *= 2 if training else 0.5
        self.training = training

    def eval(self):
        self.train(False)

    def step(self, closure=None):
        assert self.training
        super().step(closure)


def test_an_optimisers_evaluation_weights_are_saved_with_their_statistics_and_resumed(tmp_path, monkeypatch, no_plots):
    given = QUICK | {"method": "natural", "val_size": 16, "batch_size": 64}
    bench.train(tmp_path / "sgd", **given, optimizer=lambda model, lr: torch.optim.SGD(model.parameters(), lr, 0.9))
    given["optimizer"] = lambda model, lr: Shifted(model.parameters(), lr, 0.9)
    interrupt(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        bench.train(tmp_path / "shifted", **given)
    bench.train(tmp_path / "shifted", **given)
    found, plain = weights(tmp_path / "shifted"), weights(tmp_path / "sgd")
    assert torch.equal(found["0.weight"], 0.5 * plain["0.weight"])

    x, _ = next(Feed(train_settings(given), torch.device("cpu")).batches(1))
    features = bench.load(tmp_path / "shifted/last.safetensors").network[0](x)
    torch.testing.assert_close(found["1.running_var"], features.var((0, 2, 3)), rtol=0.02, atol=0)
