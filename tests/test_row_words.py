import pytest

from bench import UsageError
from bench.records.identity import defining
from bench.row_words import row_words, words_true_of
from bench.training.settings import train_settings


def run(**given):
    return defining(train_settings(given))


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("AT + ENGM", {"method": "AT", "outer": "ENGM"}),
        ("trades+engm quick muon", {"method": "trades", "outer": "engm", "inner": "quick", "optimizer": "muon"}),
        ("at augment=crop,cutmix", {"method": "at", "augment": "crop,cutmix"}),
        ("method = at, weight-decay=1e+0", {"method": "at", "weight_decay": "1e+0"}),
        ("method=at,lr=0.1,engm", {"method": "at", "lr": "0.1", "outer": "engm"}),
        ("AT + MSGD (lr=0.1, epochs=4)", {"method": "AT", "outer": "MSGD", "lr": "0.1", "epochs": "4"}),
        ("a.py:loss:T=2,s=1 outer=a.py:step", {"method": "a.py:loss:T=2,s=1", "outer": "a.py:step"}),
        ("'my, files/a.py:loss' method.T=2", {"method": "my, files/a.py:loss", "method.T": "2"}),
        ("mine.py:loss,share=0.3 engm", {"method": "mine.py:loss", "method.share": "0.3", "outer": "engm"}),
        ("copy(2)/a.py:loss:sizes=(1,2)", {"method": "copy(2)/a.py:loss:sizes=(1,2)"}),
    ],
)
def test_words_stand_for_settings(words, settings):
    assert row_words(words).settings() == settings


@pytest.mark.parametrize(
    "words",
    [
        "at muon",
        "Vanilla + ENGM_fast",
        "trades kl-weight=3",
        "trades_awp quick",
        "augment=cutmix,flip,crop",
        "norm=Linf eps=4/255",
        "schedule=onecycle",
        "nft nft-labels=yes",
        "mart ema=0",
    ],
)
def test_words_match_the_run_that_they_build_and_not_the_default_one(words):
    built = run(**row_words(words).settings())
    assert row_words(words).matches(built)
    assert not row_words(words).matches(run())
    assert all(row_words(word).matches(built) for word in words_true_of(built))


OWN = {"method": "new/mine.py:loss:power=2,share=0.3", "outer": "mine.py:sam", "lr": 0.1}


@pytest.mark.parametrize(
    "words",
    ["mine.py:loss", "/home/me/mine.py:loss", "new/mine.py:loss:share=0.3", "loss + mine.py:sam", "method.power=2"],
)
def test_a_users_function_answers_to_any_of_its_parts(words):
    assert row_words(words).matches(OWN)
    assert {"loss", "mine.py:loss", "share=0.3", "method.power=2"} <= set(words_true_of(OWN))


@pytest.mark.parametrize(
    "words", ["", "old/mine.py:loss", "mine.py:loss:share=1", "outer.power=2", "loss lr=0.2", "loss rate=0.1", "at"]
)
def test_one_untrue_word_prevents_a_match(words):
    assert not row_words(words).matches(OWN)


def test_words_that_match_nothing_are_an_error():
    rows = [run(), run(optimizer="muon")]
    assert row_words("at muon").pick(rows, "baseline") == [1]
    with pytest.raises(UsageError, match=r"baseline describes none of its rows: at \+ msgd \+ muon, at \+ msgd \+ sgd"):
        row_words("at adam").pick(rows, "baseline")


@pytest.mark.parametrize(("words", "message"), [(" + ", "cannot be empty"), ("at trades", "method twice")])
def test_words_that_build_no_side_are_refused(words, message):
    with pytest.raises(UsageError, match=message):
        row_words(words).settings()
