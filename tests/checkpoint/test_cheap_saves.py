"""What makes saving cheap must not cost any guarantee."""

import threading

import fsspec
import pytest
import torch
from torch import nn

import keepbest
from keepbest.checkpoint.saving import Saver
from keepbest.errors import StoreError
from keepbest.store.backends.s3_bulk import BulkClient
from keepbest.store.location import Location
from tests.support.projects import same_weights
from tests.support.stores import Writer, steps, unreferenced_files

MOSTLY_FROZEN = """
    def setup(self, run):
        frozen = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 8)).requires_grad_(False)
        self.model = run.prepare(nn.Sequential(frozen, nn.Linear(8, 3)))
"""


def test_a_save_returns_before_it_is_written_and_holds_the_state_of_that_moment(tmp_path, monkeypatch):
    writer, go_on, write = Writer(tmp_path), threading.Event(), Location.write
    monkeypatch.setattr(Location, "write", lambda file, chunks: go_on.wait() and write(file, chunks))
    saver, state = Saver(writer.folder, 1, writer.attempt.commit), keepbest.State(x=torch.zeros(9), seen=[1])

    saver.save(1, {"state": state})
    state.x += 1
    state.seen.append(2)
    assert not writer.attempt.state.checkpoints
    go_on.set()
    buffers = [block.data_ptr() for block in saver._stage._blocks]
    saver.save(2, {"state": state})
    saver.wait()

    first, second = (keepbest.resolve(f"toy/first@step={step}", tmp_path).state_dict("state") for step in (1, 2))
    assert (first["x"].sum(), first["seen"], second["x"].sum()) == (0, [1], 9)
    assert [block.data_ptr() for block in saver._stage._blocks] == buffers


def test_a_background_error_is_raised_by_the_next_save(tmp_path, monkeypatch):
    writer = Writer(tmp_path)
    saver = Saver(writer.folder, 1, writer.attempt.commit)
    (writer.folder / "checkpoints").write([b"A file is in the way."])
    saver.save(1, {"model": writer.model})
    with pytest.raises(StoreError, match="Cannot write"):
        saver.save(2, {"model": writer.model})


def test_ranks_share_the_writing(project):
    recipe = project.add(
        MOSTLY_FROZEN.replace(".requires_grad_(False)", "").replace(
            "nn.Linear(512, 8)", "*[nn.Linear(512, 512) for _ in range(3)], nn.Linear(512, 8)"
        )
    )
    files = project.train(recipe=recipe, workers=2, epochs=1, params__lr=1e-4).latest.manifest.files
    written = [sum(file.size for path, file in files.items() if f".r{rank}-" in path) for rank in (0, 1)]
    assert min(written) > 0.4 * sum(written)


def test_frozen_weights_are_stored_once_per_run_through_pruning_and_a_resume_on_other_workers(project):
    options = {
        "recipe": project.add(MOSTLY_FROZEN),
        "checkpoint": {"keep_last": 1, "every_steps": 5, "metric": None, "mode": None},
    }
    shared = (project.train(epochs=1, workers=2, **options).folder / "shared").names()
    run = project.train(epochs=2, workers=3, **options)
    weights = sum(tensor.nbytes for tensor in project.weights().values())

    assert steps(run) == [20] and (run.folder / "shared").names() == shared and not unreferenced_files(run)
    own = sum(file.size for path, file in run.latest.item("model").files.items() if not path.startswith("shared/"))
    assert own < 0.03 * weights and not run.latest.verify()


def test_unchanged_means_by_content(tmp_path):
    writer, model = Writer(tmp_path, keep_last=1), nn.Linear(100, 100).requires_grad_(False)
    twin = nn.ModuleDict({"a": model, "b": nn.Linear(100, 100)})
    twin["b"].load_state_dict(model.state_dict())
    for change in (0, 0, 0, 1):
        model.weight.data += change
        checkpoint = writer.save(items={"model": twin})
        assert same_weights(keepbest.resolve(checkpoint.uri).state_dict(), twin.state_dict())
    tensors = checkpoint.index("model").parts[0].tensors
    assert [tensors[key].slices[0].file.split("/")[0] for key in ("a.weight", "b.weight")] == ["checkpoints", "shared"]


@pytest.mark.slow
def test_the_bulk_path_takes_its_settings_from_s3fs(servers, monkeypatch):
    settings = {"endpoint_url": servers.url("moto"), "s3_additional_kwargs": {"ServerSideEncryption": "AES256"}}
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    fs = fsspec.filesystem("s3", key="a", secret="b", **settings)
    BulkClient(fs).put(where := {"Bucket": "keepbest", "Key": "bulk"}, [b"ab", b"", memoryview(b"c" * 300_000)])

    assert fs.cat("keepbest/bulk") == b"ab" + b"c" * 300_000
    assert fs.call_s3("head_object", **where)["ServerSideEncryption"] == "AES256"
