"""An optional `init_from` may name what is not there yet, and nothing else that is absent."""

import pytest

from keepbest.config.schema import Config
from keepbest.errors import InputError
from keepbest.jobs.claim import _find_parent
from keepbest.store.aliases import Alias, Verdict
from keepbest.store.location import Location
from keepbest.store.unresolved import is_near_miss
from tests.support.stores import Writer, flip_a_bit, record, tensor_file, write_run


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("store"))
    run = write_run(store, "first", [0.5, 0.4, 0.3], experiment="digits", keep_best=1, keep_last=1)
    write_run(store, "stage1", [None], "stopped", experiment="digits")
    write_run(store, "unwatched", [None], experiment="digits", metric=None)
    write_run(store, "empty", [], "failed", experiment="digits")
    broken = Writer(store, "broken", experiment="digits")
    flip_a_bit(tensor_file(checkpoint := broken.save(0.5)))
    broken.attempt.mark_damaged(checkpoint.saved, "It is damaged.")
    broken.claim.finish("failed")
    alias = Alias(Location(store), "digits", "production")
    record(alias, run.latest, Verdict(promoted=True, reason=""), forced=True)
    return store


def parent(store, ref):
    given = {"ref": ref.format(store=store), "optional": True}
    return _find_parent(
        Config(experiment="digit", recipe="a.py:A", epochs=1, batch_size=1, storage=store, init_from=given)
    )


@pytest.mark.parametrize(
    "ref",
    [
        "letters@best",
        "digit@champion",
        "digits2@best",
        "digits@champion",
        "digits/second@latest",
        "digits/stage2@latest",
        "digits/lr-*@best",
        "digits/empty@best:val_accuracy:max",
        "digits/stage1@best",
        "digits/stage1@step=5",
        "{store}/digits/runs/second/checkpoints/step-00000001",
    ],
)
def test_what_is_not_there_yet_starts_from_scratch(store, ref):
    assert parent(store, ref) is None


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        ("digits/first@best:val_los:min", "val_loss"),
        ("digits/empty@best:val_los:min", "val_loss"),
        ("digits/frist@best", 'misspelling of "first"'),
        ("digits/frist*@best", 'misspelling of "first"'),
        ("digtis@champion", 'misspelling of "digits"'),
        ("Digits@best", 'misspelling of "digits"'),
        ("digits@prodcution", 'misspelling of "production"'),
        ("digits@lastest", 'misspelling of "latest"'),
        ("digits/first@step=1", "will not save step 1"),
        ("digits/first@step=30", "will not save step 30"),
        ("digits/unwatched@best", "No run has a metric"),
        ("digits/broken@latest", "damaged"),
        ("digits/first@best:val_loss", "needs a direction"),
        ("{store}/digits/runs/firts/checkpoints/step-00000003", 'misspelling of "first"'),
        ("{store}/digits/runs/first/checkpoints/step-00000001", "pruned"),
    ],
)
def test_a_mistake_is_refused(store, ref, message):
    with pytest.raises(InputError, match=message):
        parent(store, ref)


@pytest.mark.on("s3")
def test_a_store_that_cannot_be_asked_is_not_an_empty_one(bucket, monkeypatch):
    with pytest.raises(InputError, match="does not exist"):
        parent("s3://no-such-bucket/prefix", "digits@best")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match="credentials"):
        parent(bucket, "digits@best")


@pytest.mark.parametrize(
    ("name", "other", "slip"),
    [
        ("warm_up", "warm-up", True),
        ("pretrainng2", "pretraining2", True),
        ("lr-a", "lr-b", False),
        ("run", "run2", False),
        ("2026-01-05", "2026-01-06", False),
        ("lr1.5", "lr15", False),
        ("roberta", "deberta", False),
    ],
)
def test_near_misses(name, other, slip):
    assert is_near_miss(name, other) == slip
