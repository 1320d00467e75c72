import enum
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
from omegaconf import MISSING, OmegaConf

import keepbest
from keepbest.config.loading import load_config
from keepbest.errors import InputError
from tests.support.projects import CONFIG


class Mode(enum.Enum):
    MIN = 0
    MAX = 1


class Size(enum.Enum):
    SMALL = 16


@dataclass
class Checkpoint:
    metric: str = "val_loss"
    mode: Mode = Mode.MIN


@dataclass
class Parameters:
    size: Size = Size.SMALL
    data: Path = Path("data")
    layers: list[int] = field(default_factory=lambda: [1, 2])


@dataclass
class Structured:
    experiment: str = MISSING
    extends: str | None = None
    run: str = "${experiment}-${epochs}"
    recipe: str = "toy.py:Toy"
    storage: Path = Path("/store")
    epochs: int = 2
    batch_size: int = 6
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    params: Parameters = field(default_factory=Parameters)


def test_a_structured_config_reads_as_a_file_would():
    config = load_config(OmegaConf.structured(Structured(experiment="toy"))).config
    assert (config.run, config.storage, config.checkpoint.mode) == ("toy-2", "/store", "min")
    assert config.params == {"size": 16, "data": "data", "layers": [1, 2]}


def test_a_part_of_a_config_is_resolved_against_the_whole_and_an_escape_is_left_to_keepbest():
    params = {"lr": "${rate}", "net": "${net}", "token": r"\${secret:TOKEN}"}
    whole = OmegaConf.create({"rate": 0.1, "net": {"sizes": [1, "${rate}"]}, "job": CONFIG | {"params": params}})
    assert load_config(whole.job).config.params == {"lr": 0.1, "net": {"sizes": [1, 0.1]}, "token": "${secret:TOKEN}"}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("???", r"params.a is \?\?\?.*Give it one"),
        ([1, "???"], r"params.a.1 is \?\?\?"),
        ("${nowhere}", "params.a cannot be resolved: .*'nowhere' not found"),
        ("${params.a}", "params.a cannot be resolved"),
        ({"b": "${oc.env:UNSET}"}, "params.a.b cannot be resolved: .*UNSET"),
        ("${secret:TOKEN}", "params.a cannot be resolved: .*put a backslash"),
    ],
)
def test_a_value_that_cannot_be_had_is_refused_by_its_key(value, message):
    broken = {"params": {"a": value}}
    with pytest.raises(InputError, match=f"^config: {message}"):
        keepbest.train(OmegaConf.create(CONFIG | broken))
    for call, first in ((keepbest.train, CONFIG), (keepbest.evaluate, "toy")):
        with pytest.raises(InputError, match=f"^override: {message}"):
            call(first, OmegaConf.create(broken))


def test_what_is_no_mapping_is_refused():
    with pytest.raises(InputError, match="not a ListConfig"):
        keepbest.train(OmegaConf.create([1]))
    with pytest.raises(InputError, match="Overrides are a mapping"):
        keepbest.train(CONFIG, ["epochs=1"])


def test_calls_run_where_the_script_started_though_hydra_has_moved_it(project, tmp_path, monkeypatch):
    (output := tmp_path / "outputs").mkdir()
    hydra = OmegaConf.create({"runtime": {"cwd": str(project.folder), "output_dir": str(output)}})
    running = SimpleNamespace(HydraConfig=SimpleNamespace(initialized=lambda: True, get=lambda: hydra))
    monkeypatch.setitem(sys.modules, "hydra.core.hydra_config", running)
    own = {"run": "lr-${params.lr}", "params": {"lr": 0.01}, "epochs": 1, "storage": "../store"}
    config = OmegaConf.create({"extends": "config.yaml", "evaluate": {"split": ["val"], "device": "cpu"}, **own})
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)

    monkeypatch.chdir(output)
    assert keepbest.train(config)["uri"] == project.run("lr-0.01").folder.uri
    assert keepbest.evaluate("toy", config.evaluate, config.storage)["split"] == "val"
    assert Path.cwd() == output

    monkeypatch.chdir(tmp_path)  # The script's own choice of a folder is left alone.
    with pytest.raises(InputError, match=f"no file {tmp_path}/config.yaml"):
        keepbest.train(config)


def test_the_logging_that_hydra_sets_up_gets_no_secret(project, said, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_a1b2c3d4e5f6g7h8")
    project.train(epochs=1, run="hf_a1b2c3d4e5f6g7h8")
    assert "Training toy/${secret:HF_TOKEN}" in said() and "a1b2c3" not in said()
    assert "Training" not in capsys.readouterr().err


def test_neither_library_is_needed():
    code = (
        "import sys; sys.modules.update(omegaconf=None, hydra=None)\n"
        "from keepbest.executors import calls; from keepbest.config.loading import load_config\n"
        f"with calls.where_hydra_started(): load_config({CONFIG})"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
