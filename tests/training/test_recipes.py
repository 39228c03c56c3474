"""What is no loss: Muon, warm-ups, soft labels, several norms, frozen and slowed parts, and 16 bits."""

from copy import deepcopy

import pytest
import timm
import torch
from torch import nn

from bench.errors import UsageError
from bench.hardware import tuning
from bench.methods import METHODS
from bench.training.example_norms import NormMeter
from bench.training.optimizers import Muon, _orthogonalised
from bench.training.step import in_half_precision
from tests.training import oracles
from tests.training.helpers import CLASSES, batch, network, stepper_for, take_step
from tests.training.oracles import flat


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_equals_torchs_on_matrices_and_adamw_on_the_rest(shape):
    ours = [nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(5, 2))]
    theirs, start = deepcopy(ours), flat(ours)
    optimizers = [
        muon := Muon(ours[:1], ours[1:], lr=0.1, momentum=0.8, weight_decay=0.1),
        torch.optim.Muon(theirs[:1], lr=0.1, momentum=0.8, weight_decay=0.1, ns_steps=3),
        torch.optim.AdamW(theirs[1:], muon.param_groups[1]["lr"], (0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(4):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (flat(ours) - flat(theirs)).norm() < 0.04 * (flat(theirs) - start).norm()  # torch's works in bf16
    torch.testing.assert_close(ours[1], theirs[1])


def test_muon_takes_a_convolution_as_one_row_per_filter_and_leaves_the_head_to_adam():
    model, twin, (x, y) = network(), network(), batch()
    stepper = stepper_for(model, method="natural", optimizer="muon", lr=0.1, weight_decay=0)
    take_step(stepper, 0)
    oracles.at(twin, x, x, y).mean().backward()
    moves = [theirs.weight - ours.weight for ours, theirs in [(model[3], twin[3]), (model[-1], twin[-1])]]
    torch.testing.assert_close(moves[0].flatten(1), 0.1 * _orthogonalised(twin[3].weight.grad.flatten(1)))
    assert torch.equal(moves[1].sign(), twin[-1].weight.grad.sign()) and moves[1].abs().std() < 1e-4


@pytest.mark.parametrize(
    ("given", "shares"),
    [
        ({"warmup": 0.25}, {0: 0.25, 2: 0.75, 3: 1, 7: 1, 8: 0.1}),
        ({"method": "nft", "ft_ratio": 0.5, "schedule": "delayed-cosine"}, {0: 1, 7: 1, 8: 0.1, 12: 0.05}),
    ],
)
def test_rates(given, shares):
    stepper = stepper_for(network(), lr=1, **given)
    assert {update: stepper.rate(update) for update in shares} == pytest.approx(shares)


@pytest.mark.parametrize("inner", ["pgd", "quick"])
def test_norms_take_turns_and_their_radii_warm_up(inner):
    given = {"inner": inner, "lr": 1e-30, "schedule": "constant"}
    stepper = stepper_for(network(), norm="linf,l2", eps="0.2,1", eps_warmup=0.25, **given)
    for update, norm, eps in [(0, "l2", 0.25), (1, "linf", 0.1), (4, "l2", 1), (5, "linf", 0.2)]:
        alone = stepper_for(network(), norm=norm, eps=eps, **given)
        torch.testing.assert_close(take_step(stepper, update).losses, take_step(alone, update).losses)


@pytest.mark.parametrize(("inner", "outer"), [("pgd", "engm"), ("quick", "engm-fast")])
@pytest.mark.parametrize("method", METHODS)
def test_one_hot_rows_train_as_class_numbers_do(method, inner, outer):
    models, (x, y) = (network(), network()), batch()
    for model, labels in zip(models, (y, torch.eye(CLASSES)[y]), strict=True):
        torch.manual_seed(0)
        stepper_for(model, method=method, inner=inner, outer=outer, nft_labels=True)(
            x, labels, 0, torch.Generator().manual_seed(0)
        )
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("method", ["at", "trades", "mart", "fat"])
def test_under_soft_labels_the_attack_climbs_and_the_loss_is_the_mean_over_classes(method):
    model, (x, _), y = network(), batch(), torch.rand(6, CLASSES).mul(3).softmax(1)
    stepper = stepper_for(deepcopy(model), method=method)
    inner = stepper.inner(stepper.threats[0])
    start = inner.start(inner.threat, x, torch.Generator().manual_seed(0))
    options = {"trades": {"climbs": "kl"}, "fat": {"patience": 0}}.get(method, {})
    x_adv = oracles.pgd(model, x, start, y, "l2", 128 / 255, 15 / 255, 3, **options)
    loss = getattr(oracles, method, oracles.at)
    expected = sum(y[:, k] * loss(model, x, x_adv, torch.full((6,), k)) for k in range(CLASSES))
    torch.testing.assert_close(
        stepper(x, y, 0, torch.Generator().manual_seed(0)).losses, expected, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("patterns", "same"), [("backbone", "0134"), ("BatchNorm", "14"), ("[01], 7", "017"), ("4.*", "4")]
)
def test_frozen_parts_keep_their_weights_and_statistics(patterns, same):
    model = network(batch_norm=True)
    before, stepper = deepcopy(model.state_dict()), stepper_for(model, method="awp", outer="engm", freeze=patterns)
    take_step(stepper, 0), take_step(stepper, 1)
    unchanged = {name: torch.equal(value, before[name]) for name, value in model.state_dict().items()}
    assert unchanged == {name: name[0] in same for name in before}


@pytest.mark.parametrize(("patterns", "message"), [("layer1", "matches nothing"), ("*", "nothing to train")])
def test_freezing_nothing_or_everything_is_refused(patterns, message):
    with pytest.raises(UsageError, match=message):
        stepper_for(network(), freeze=patterns)


@pytest.mark.parametrize("optimizer", ["sgd", "muon", lambda model, lr: torch.optim.RMSprop(model.parameters(), lr)])
def test_the_backbone_moves_by_its_share_and_the_head_in_full(optimizer):
    full, slowed, start = network(), network(), network()
    take_step(stepper_for(full, optimizer=optimizer), 0)
    take_step(stepper_for(slowed, optimizer=optimizer, backbone_lr_ratio=0.25), 0)
    for name, weight in start.state_dict().items():
        expected = weight.lerp(full.state_dict()[name], 1.0 if name[0] == "7" else 0.25)
        torch.testing.assert_close(slowed.state_dict()[name], expected)


@pytest.mark.parametrize("outer", ["msgd", "engm", "engm-fast"])
def test_with_bf16_hardware_the_update_runs_in_it_and_stays_near_the_plain_one(monkeypatch, outer):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setitem(tuning._FLOPS_THAT_REPAY_HALF, "cpu", 0)
    moves = []
    for plain in (False, True):
        model, dtypes = network(batch_norm=True), set()
        stepper = stepper_for(model, method="trades-awp", outer=outer, batch_size=32, inner="quick", plain=plain)
        model[3].register_forward_hook(lambda layer, x, out, seen=dtypes: seen.update([out.dtype][: layer.training]))
        assert take_step(stepper, 0, 32).losses.dtype == torch.float32
        assert dtypes == {torch.float32 if plain else torch.bfloat16}
        assert ("update in bf16" in stepper.speed_ups) != plain
        moves.append(flat(model.parameters()) - flat(network(batch_norm=True).parameters()))
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[1].norm()


@pytest.mark.parametrize("kind", ["batch norm", "vit", "convnext"])
def test_engms_norms_stay_right_in_16_bits(kind):
    if kind == "vit":
        model = timm.models.VisionTransformer(8, 4, 2, CLASSES, embed_dim=16, depth=1, num_heads=2, init_values=0.5)
    elif kind == "convnext":
        model = timm.models.ConvNeXt(2, CLASSES, depths=(1,) * 4, dims=(8,) * 4, patch_size=1, ls_init_value=0.5)
    else:
        model = network(batch_norm=True)
    x, y = batch(count=16, shape=(2, 6, 6) if kind == "batch norm" else (2, 8, 8))
    with NormMeter(model, 16) as meter:
        losses = oracles.at(model, x, x, y)
    with in_half_precision(model, torch.bfloat16), NormMeter(model, 16, torch.bfloat16) as half_meter:
        half_losses = oracles.at(model, x, x, y)
    torch.testing.assert_close(half_meter.norms(half_losses), meter.norms(losses), rtol=0.05, atol=0)
