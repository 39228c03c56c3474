import pytest
from PIL import Image
from scipy.stats import binomtest

import bench
from tests.evaluation.specimens import distances


def test_every_result_has_wilsons_interval(bench_eval, files):
    finished = bench_eval(*files.words, "--suite=fast", "--json")
    low, high = binomtest(files.robust.count("1"), 40).proportion_ci(method="wilson")
    assert finished.json["interval"] == pytest.approx({"low": 100 * low, "high": 100 * high}, abs=0.01)
    assert f"{100 * low:.1f}–{100 * high:.1f}" in finished.err and "claim" not in finished.json


@pytest.mark.parametrize(
    ("end", "offset", "verdict"),
    [("high", 0.1, "refuted"), ("high", -0.1, "consistent"), ("low", 0.1, "consistent"), ("low", -0.1, "not reached")],
)
def test_arrays_in_memory_are_a_sample_of_the_claims_test_set(files, end, offset, verdict):
    def evaluate(**given):
        return bench.evaluate(files.model, files.x, files.y, norm="linf", eps=0.01, suite="pgd", **given)

    assert evaluate(claim=getattr(evaluate().interval, end) + offset).claim.verdict == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(1.01, "refuted"), (0, "consistent"), (-1.01, "not reached")])
def test_a_claim_on_the_whole_test_set_has_no_sampling_error(bench_eval, files, offset, verdict):
    value = round(2.5 * files.robust.count("1") + offset, 2)
    finished = bench_eval(*files.words, "--suite=fast", f"--claim={value}%", "--json")
    assert finished.json["claim"] == {"value": value, "verdict": verdict} and verdict in finished.err


@pytest.mark.parametrize(
    ("claim", "n", "verdict"),
    [
        (66.7, 30, "consistent"),
        (67, 30, "consistent"),
        (66.8, 30, "refuted"),
        (75, 9, "consistent"),
        (75, 27, "refuted"),
    ],
)
def test_a_claim_allows_for_its_rounding_and_for_the_examples_left_out(files, claim, n, verdict):
    """Every third of 30 examples is wrong. Nine wrong among the first 27 leave at most 70% for the whole."""
    files.x = files.x[:30]
    files.y = files.model(files.x).argmax(1)
    files.y[::3] = (files.y[::3] + 1) % 5
    files.save()
    result = bench.evaluate_checkpoint(files.weights, **files.given | {"eps": 0}, n=n, claim=claim)
    assert (result.accuracy["clean"], result.claim.verdict) == (pytest.approx(200 / 3), verdict)


def test_a_claim_of_none_robust_is_consistent_with_none(files):
    assert bench.evaluate(files.model, files.x, files.y, eps=5, suite="pgd", claim=0).claim.verdict == "consistent"


@pytest.mark.parametrize(
    ("words", "hint"), [(["--claim=0.8293"], "82.93"), (["--claim=80", "--eps=0.02"], "one threat")]
)
def test_an_unclear_claim_is_refused(bench_eval, files, words, hint):
    assert hint in bench_eval(*files.words, *words).mistake


def test_smallest_gives_each_radius_the_median_and_the_whole_curve(bench_eval, files, pictures, tmp_path):
    finished = bench_eval(*files.words, "--suite=pgd", "--smallest", "--json")
    result, exact = finished.json, distances(files.model, files.x, files.y, "linf").clamp_min(0)
    assert result["smallest"] == pytest.approx(exact.tolist(), rel=0.02, abs=1e-6)
    assert result["smallest_median"] == pytest.approx(float(exact[exact > 0].quantile(0.5)), rel=0.02)
    assert all(percent == 2.5 * sum(r > eps for r in result["smallest"]) for eps, percent in result["curve"])
    assert result["outcomes"]["best_known"] == files.robust and "smallest" not in result["accuracy"]
    assert "the median is" in finished.err and list(tmp_path.glob("runs/linear/results/*.curve.pdf"))


def test_a_targeted_figure_stands_apart_and_its_breaks_count(files):
    result = bench.evaluate(files.model, files.x, files.y, norm="linf", eps=1, step=1e-9, suite="pgd", target=3)
    assert (result.targeted.success, result.targeted.examples) == (100, int((files.y != 3).sum()))
    assert "targeted" not in result.accuracy
    assert {kept for kept, label in zip(result.outcomes["best_known"], files.y, strict=True) if label != 3} == {"0"}


@pytest.mark.parametrize("target", ["Dog", "aim", "random", "dgo"])
def test_a_target_is_a_name_a_column_or_random(target, bench_eval, files, tmp_path):
    names, rows = ["ant", "bee", "cat", "dog", "eel"], ["image,label,aim"]
    (tmp_path / "images").mkdir()
    for number, x in enumerate(files.x[:10]):
        Image.fromarray((255 * x[0]).byte().numpy()).save(tmp_path / f"images/{number}.png")
        rows.append(f"{number}.png,{names[number % 5]},{names[number % 5 if number < 3 else 4 - number % 5]}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    words = [word for word in files.words if not str(word).startswith("--data=")]
    finished = bench_eval(
        *words, "--data=images", "--labels=table.csv:image,label", "--suite=pgd", "--target", target, "--json"
    )
    if target == "dgo":
        assert "dgo" in finished.mistake
    else:
        assert finished.json["targeted"]["examples"] == {"Dog": 8, "aim": 6, "random": 10}[target]
