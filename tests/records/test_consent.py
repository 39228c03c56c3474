import json
import shutil
from pathlib import Path

import pytest
import safetensors
import safetensors.torch

import bench
from bench.records.run import Invocation

QUICK = {"arch": "net.py:make", "data": "d.npz", "epochs": 1, "eps": 0}
MARKING = "open('MARK', 'w').close()\n"


def as_another_user(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))


def forged(source, target, training=(), **card):
    with safetensors.safe_open(source, "pt") as file:
        stored = json.loads(file.metadata()["bench"])
    stored |= card | {"training": stored["training"] | dict(training)}
    safetensors.torch.save_file(safetensors.torch.load_file(source), target, {"bench": json.dumps(stored)})
    return target


USES = {
    "load": lambda **given: bench.load("run", **given),
    "eval": lambda **given: bench.evaluate_checkpoint("run", data="d.npz", **given),
    "init": lambda **given: bench.train("more", **QUICK | {"arch": None}, init="run", **given),
    "transfer": lambda **given: bench.evaluate_checkpoint("ours", eps=0.1, suite="pgd", attack="transfer:run", **given),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("arch", ["net.py:make", "net:make"])
def test_a_received_run_runs_its_code_only_with_consent_which_is_remembered(use, arch, tmp_path, monkeypatch):
    Path("net.py").write_text(MARKING + Path("net.py").read_text())
    bench.train("run", **QUICK | {"arch": arch})
    as_another_user(monkeypatch, tmp_path)
    bench.train("ours", **QUICK | {"arch": "fc-a"})
    Path("MARK").unlink()
    with pytest.raises(bench.UsageError, match=r"--trust-code, which runs \S*net(.py)?:make"):
        USES[use]()
    assert not Path("MARK").exists()
    USES[use](trust_code=True)
    USES[use]()


@pytest.mark.parametrize(
    "arch", ["os:abort", "theirs.py:make", "theirs:make", "net.py:nn.Linear", "theirs/net.py:make", "theirs.py"]
)
def test_having_trained_with_some_code_allows_no_other(arch):
    bench.train("run", **QUICK)
    Path("theirs").mkdir()
    for file in ("theirs.py", "theirs/net.py"):
        Path(file).write_text(MARKING + Path("net.py").read_text())
    with pytest.raises(bench.UsageError):
        bench.load(forged("run/best.safetensors", "got.safetensors", {"code": {}}, arch=arch))
    assert not Path("MARK").exists()


def test_a_copy_of_ones_own_code_is_not_trusted_beside_a_strangers_module(project):
    bench.train("run", **QUICK)
    project.rename(moved := project.with_name("moved"))
    assert bench.evaluate_checkpoint(moved / "run").examples == 40
    (moved / "sympy.py").write_text(MARKING)
    with pytest.raises(bench.UsageError, match="--trust-code"):
        bench.load(moved / "run")


def test_a_received_file_chooses_no_file_to_read(tmp_path):
    bench.train("run", **QUICK | {"arch": "fc-a"})
    private = shutil.copy("d.npz", tmp_path / "private.npz")
    got = forged("run/best.safetensors", "got.safetensors", {"data_source": str(private)})
    with pytest.raises(bench.UsageError, match=r"--data.*private.npz"):
        bench.evaluate_checkpoint(got)
    assert (
        bench.evaluate_checkpoint(got, data=private).examples
        == bench.evaluate_checkpoint(got, trust_code=True).examples
    )


def test_an_own_run_finds_code_and_data_outside_its_project_from_anywhere(tmp_path, monkeypatch):
    (far := tmp_path / "far" / "away").mkdir(parents=True)
    data, net = (shutil.move(name, far) for name in ("d.npz", "net.py"))
    run = bench.train("run", **QUICK | {"data": data, "arch": f"{net}:make"}).folder.resolve()
    monkeypatch.chdir(tmp_path / "state")
    assert bench.evaluate_checkpoint(run).examples == 40


def test_neither_a_config_file_nor_a_stored_command_consents_for_its_reader(tmp_path, monkeypatch):
    Path("net.py").write_text(MARKING + Path("net.py").read_text())
    bench.train("run", **QUICK)
    as_another_user(monkeypatch, tmp_path)
    Path("MARK").unlink()
    Path("got.toml").write_text("init = 'run'\ndata = 'd.npz'\nepochs = 1\nTrust_Code = true")
    with pytest.raises(bench.UsageError, match="--trust-code"):
        bench.train("more", config="got.toml")
    assert not Path("MARK").exists()
    assert Invocation({"trust_code": True, "trust_pickle": True, "seed": "1"}, []).line("eval") == "eval --seed 1"
