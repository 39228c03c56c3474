import ast
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.errors import UsageError
from bench.plugins.hashing import plugin_digest
from bench.plugins.local_files import MOST_PARSED
from bench.plugins.naming import plugin_from


@pytest.mark.parametrize(
    ("spec", "location", "parameters"),
    [
        ("a.py:f", "a.py", {}),
        ("my project/a.py:f:b=2, a = 8/255", "my project/a.py", {"a": 8 / 255, "b": 2}),
        (r"C:\work\a.PY:f:on=TRUE:kind=soft", r"C:\work\a.PY", {"on": True, "kind": "soft"}),
        ("package.module:f:sizes=[1, 2],rate=1e-3,", "package.module", {"sizes": [1, 2], "rate": 0.001}),
        ("a.py:f:teacher=other.py:net,T=4", "a.py", {"teacher": "other.py:net", "T": 4}),
    ],
)
def test_a_spec_as_users_type_it(spec, location, parameters):
    plugin = plugin_from(spec)
    assert (plugin.location, plugin.name, plugin.parameters) == (location, "f", parameters)
    assert plugin.label.startswith(("a.", "package.module:f"))


@pytest.mark.parametrize(
    ("spec", "message"), [("a.py:f:0.3", "key=value"), ("a.py:f:a=1,a=2", "twice"), ("a.py", "Name")]
)
def test_a_malformed_spec_is_explained(spec, message):
    with pytest.raises(UsageError, match=message):
        plugin_from(spec)


VALUES = st.one_of(st.integers(), st.floats(allow_nan=False), st.booleans(), st.none(), st.text("a1 ,=:/.", max_size=6))


@given(st.dictionaries(st.sampled_from("abC"), VALUES | st.lists(st.integers(), max_size=3)))
def test_a_passed_functions_parameters_are_spelled_so_that_they_parse_back(parameters):
    plugin = plugin_from(partial(given, **parameters))
    assert (
        plugin_from(str(plugin)).parameters
        == pickle.loads(pickle.dumps(plugin_from(str(plugin)))).parameters
        == parameters
    )


def test_a_numpy_number_is_spelled_as_a_number():
    assert plugin_from(partial(given, share=np.float64(0.5))).endswith(":given:share=0.5")


def digest(source):
    names = {"partial": partial, "__name__": "__main__"}
    exec(source, names)
    return plugin_digest(plugin_from(names["loss"]))


BASE = "SEED = 0\nWEIGHT = 2\ncalls = 0\ndef helper(v, k=3): return v * WEIGHT\n"
BASE += "def loss(v):\n global calls\n calls += 1\n return helper(v) + 1\n"
OBJECT = "class Loss:\n def __init__(self, w): self.w = w\n def __call__(self, v): return v * self.w\nloss = Loss(2)"
READS = """
import argparse, numpy, torch
SEED = 0
class Holder:
    def __init__(self, w): self.w = w
class Shared: w = [0.5]
held = {}
def loss(v): return v * held
"""
HOLDERS = [
    "[1, 0.5]",
    "{'w': {0.5}}",
    "torch.tensor([1, 0.5])",
    "numpy.full(3000, 0.5)",
    "torch.nn.CrossEntropyLoss(torch.tensor([1, 0.5]))",
    "argparse.Namespace(w=0.5)",
    "Holder([0.5])",
    "Shared",
]


@pytest.mark.parametrize(
    ("source", "old", "new", "same"),
    [
        (BASE, "SEED = 0", "\n\nSEED = 1", True),
        (BASE, "WEIGHT = 2", "WEIGHT = 3", False),
        (BASE, "v * W", "v + W", False),
        (BASE, "k=3", "k=4", False),
        (BASE, "+ 1\n", "+ 1.5\n", False),
        (OBJECT, "Loss(2)", "Loss(3)", False),
        (OBJECT, "v * self", "v / self", False),
        (BASE.replace("+ 1\n", "+ calls\n"), "calls = 0", "calls = 9", False),
        *((READS.format(value), "0.5", "0.25", False) for value in HOLDERS),
        *((READS.format(value), "SEED = 0", "SEED = 1", True) for value in HOLDERS),
        (
            READS.format("argparse.Namespace(logit_weight=0.5)").replace("* held", "* held.logit_weight"),
            "0.5",
            "5",
            False,
        ),
    ],
)
def test_a_passed_function_is_identified_by_what_it_reads(source, old, new, same):
    assert (digest(source) == digest(source.replace(old, new))) == same


SCRIPT = """
import dataclasses, functools, logging, threading
from bench.plugins.hashing import plugin_digest
from bench.plugins.naming import plugin_from
@dataclasses.dataclass
class Config:
    weight: float = 2.0
    def scaled(self, v): return v * self.weight
@functools.cache
def rate(k): return 1 if k == 0 else rate(k - 1) / 2
cfg, kinds, log, lock = Config(), {"a", "b", "c", "d"}, logging.getLogger("mine"), threading.Lock()
def loss(v):
    with lock: log.info("called")
    return [cfg.scaled(v) * rate(2) for kind in kinds if kind in {"a", "z", "y"}]
print(plugin_digest(plugin_from(loss)))
"""


def test_a_passed_function_has_one_hash_in_every_process(tmp_path):
    def printed(name, script, hash_seed):
        (tmp_path / name).write_text(script)
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(Path(__file__).parents[2])}
        return subprocess.run(
            [sys.executable, tmp_path / name], env=environment, check=True, capture_output=True
        ).stdout

    same = printed("a.py", SCRIPT, "1")
    assert printed("b.py", "# moved\n\n" + SCRIPT, "2") == same != printed("a.py", SCRIPT.replace("/ 2", "/ 3"), "1")


@pytest.mark.parametrize(("spec", "body"), [("mine.py:f:file=w.npy", "file"), ("mine.py:f", "'w.npy'")])
def test_the_data_that_a_file_reads_counts_and_what_it_writes_does_not(spec, body, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(f"def f(file=None):\n open('log.txt', 'a').write('.')\n return np.load({body})")
    digests = []
    for weights, log in ["aa", "ab", "bb"]:
        Path("w.npy").write_text(weights)
        Path("log.txt").write_text(log)
        digests.append(plugin_digest(plugin_from(spec)))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("installed", [True, False])
def test_a_large_library_is_not_parsed(installed, tmp_path, monkeypatch):
    library = tmp_path / "elsewhere" / "large"
    library.mkdir(parents=True)
    for name in ["__init__", *(f"part{k}" for k in range(MOST_PARSED))]:
        (library / f"{name}.py").write_text(f"from large import part1, part2  # {name}")
    if installed:
        (record := library.with_name("large-1.dist-info") / "RECORD").parent.mkdir()
        record.write_text("large/__init__.py,,\n")
    (tmp_path / "mine.py").write_text("import large")
    monkeypatch.syspath_prepend(library.parent)
    parsed, parse = [], ast.parse
    monkeypatch.setattr(
        ast, "parse", lambda source, *rest, **more: parsed.append(source) or parse(source, *rest, **more)
    )
    before = plugin_digest(plugin_from(f"{tmp_path}/mine.py:f"))
    (library / "part7.py").write_text("edited = True")
    assert (plugin_digest(plugin_from(f"{tmp_path}/mine.py:f")) == before) == installed
    assert not [source for source in parsed if b"part" in source]
