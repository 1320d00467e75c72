import argparse
import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import keepbest
from keepbest.config.recording import as_recorded
from keepbest.errors import InputError
from keepbest.integrations.own_loop.run_writer import folder_of
from keepbest.store.journal import RunJournal

SETTINGS = {"lr": 0.5, "betas": [0.25, 0.75]}


@dataclasses.dataclass
class Data:
    lr: float = 0.5
    betas: tuple = (0.25, 0.75)
    token: str = dataclasses.field(default="hush", repr=False)


class Model(pydantic.BaseModel):
    lr: float = 0.5
    betas: list[float] = [0.25, 0.75]


class Constants:
    lr = 0.5
    betas = (0.25, 0.75)


class Plain:
    def __init__(self):
        self.lr, self.betas, self._cache = 0.5, [0.25, 0.75], object()


@pytest.mark.parametrize(
    "given",
    [
        OmegaConf.create({"lr": 0.5, "betas": [0.25, 0.75]}),
        argparse.Namespace(**SETTINGS),
        {"lr": np.float32(0.5), "betas": np.array([0.25, 0.75])},
        {"lr": torch.tensor(0.5), "betas": {0.75, 0.25}},
        *(Data(), Model(), Constants, Constants(), Plain()),
    ],
    ids=lambda given: type(given).__name__,
)
def test_a_config_object_keeps_its_structure_at_any_depth(given):
    assert as_recorded(given) == SETTINGS
    assert as_recorded({"optim": [given]}) == {"optim": [SETTINGS]}


def test_what_has_no_structure_is_text_without_an_address():
    loop = Plain()
    loop.lr = loop
    given = {"a": object(), "b": lambda: 0, "c": nn.ReLU, "d": Path("/x"), "e": functools.partial(as_recorded, 1)}
    recorded = as_recorded(
        given | {"f": loop, "g": float("nan"), "h": torch.float16, "i": "caf\udce9", (1, 2): range(3)}
    )
    assert "0x" not in json.dumps(recorded, allow_nan=False)
    assert [recorded[key] for key in "cdgh"] == ["torch.nn.modules.activation.ReLU", "/x", "NaN", "torch.float16"]
    with pytest.raises(InputError, match="params is a str"):
        as_recorded("lr=1")


def test_interpolations_are_resolved_except_for_secrets_and_what_is_missing(monkeypatch):
    monkeypatch.setenv("TOKEN", "hush")
    given = OmegaConf.create({"lr": 0.5, "more": {"same": "${lr}", "key": "${oc.env:TOKEN}", "later": "???"}})
    assert as_recorded(given) == {"lr": 0.5, "more": {"same": 0.5, "key": "${oc.env:TOKEN}", "later": "???"}}


def test_a_run_whose_params_were_recorded_as_text_resumes_when_given_those(tmp_path):
    def train(lr, params=None):
        params = params or {
            "optim": OmegaConf.create({"lr": lr}),
            "tags": {"a", "b"},
            "hook": object(),
            "n": np.int64(3),
        }
        with keepbest.open_run("toy/first", storage=tmp_path, params=params) as run:
            run.save(step := run.restore(model=(model := nn.Linear(1, 1))) + 1, model=model)
        return step

    assert (train(0.1), train(0.1)) == (1, 2)
    text = {"optim": "{'lr': 0.1}", "tags": "{'b', 'a'}", "hook": "<object object at 0x7f00>", "n": "3"}
    RunJournal(folder_of("toy/first", tmp_path)).append("finish", lambda state: state.but(params=text))
    assert train(0.1, keepbest.runs("toy", tmp_path)[0].params) == 3
    with pytest.raises(InputError, match=r"params\.optim"):
        train(0.1)
