"""`--prove` as a user meets it. The bounds themselves are tested in `tests/proofs`."""

import pytest
import torch
from torch import nn

import bench
from bench.errors import ModelError, RunError
from bench.proofs.prover import CROWN, Attempt, Prover
from tests.evaluation.specimens import EPS, Around, exactly_robust, examples, linear
from tests.proofs.exact import perceptron


def test_the_two_bounds_meet_on_a_linear_model_and_proofs_are_not_repeated(files, bench_eval, monkeypatch):
    words = [*files.words, "--suite", "fast", "--prove"]
    percent = 100 * files.robust.count("1") / len(files.robust)
    assert f"lies between {percent:.1f}% (proved) and {percent:.1f}% (attacked)." in bench_eval(*words).out

    monkeypatch.setattr(Prover, "attempt", lambda *_: Attempt(2.0))
    assert bench_eval(*words, "--json").json["proved"] == {"outcomes": files.robust, "accuracy": percent}


def test_the_range_is_the_users():
    x, y = examples(linear())
    model = Around(linear(), before=lambda x: (x + 1) / 2)
    threat = {"norm": "l2", "eps": 2 * EPS["l2"], "range": "-1,1"}
    result = bench.evaluate(model, 2 * x - 1, y, suite="pgd", prove=True, **threat)
    assert result.proved.outcomes == exactly_robust(linear(), x, y, "l2")


def test_another_operation_is_refused_before_any_attack(notes):
    x, y = examples(linear())
    with pytest.raises(ModelError, match="uses tanh"):
        bench.evaluate(Around(linear(), before=torch.tanh), x, y, eps=0.01, prove=True, progress=notes)
    assert "pgd20" not in notes.text


def test_it_stops_after_a_few_examples_where_the_bound_would_be_empty(monkeypatch):
    model, x = nn.Sequential(nn.Flatten(), perceptron(36, *[32] * 8, 5)), torch.rand(40, 1, 6, 6)
    attempts, attempt = [], Prover.attempt
    monkeypatch.setattr(Prover, "attempt", lambda *given: attempts.append(1) or attempt(*given))
    result = bench.evaluate(model, x, model(x).argmax(1), norm="linf", eps=0.3, suite="pgd", prove=True)
    assert result.proved.accuracy == 0 and 2 <= len(attempts) <= 4
    assert "the bound would be empty" in result.notes["proofs"][0]


def test_a_proof_of_a_broken_example_is_an_error_and_not_a_figure(files, monkeypatch):
    monkeypatch.setattr(Prover, "attempt", lambda *_: Attempt(0.5, CROWN))
    with pytest.raises(RunError, match="proved robust, and yet an attack broke it"):
        bench.evaluate_checkpoint(files.weights, "out", suite="pgd", prove=True, **files.given)
    assert not list(files.weights.parent.glob("out/results/*"))
