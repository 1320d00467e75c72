"""One suite for every kind of store."""

import os
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import keepbest
from keepbest.errors import InputError, MissingFileError, StoreError
from keepbest.store.documents import Record
from keepbest.store.journal import Journal
from keepbest.store.location import Location, absolute_uri
from keepbest.store.ownership import check_writable
from tests.support.stores import Writer, steps, unreferenced_files, write_run


class Count(Record):
    value: int


def increment(state):
    return Count(value=(state.value if state else 0) + 1)


def test_files_are_written_listed_read_and_deleted(storage):
    root = Location(storage)
    (root / "a b/é.bin").write([b"12", memoryview(b"345")])
    (root / "a b/c/d.json").replace(b"old")
    (root / "a b/c/d.json").replace(b"new")
    buffers = [memoryview(bytearray(1)), memoryview(bytearray(4))]

    assert (root / "a b/é.bin").read_into(buffers) and b"".join(buffers) == b"12345"
    assert not (root / "a b/é.bin").read_into(buffers[1:])
    assert (root / "a b/c/d.json").read() == b"new"
    assert (root / "a b").names() == ["c", "é.bin"]
    assert sorted(root.walk()) == ["a b/c/d.json", "a b/é.bin"]
    assert (root / "a").names() == (root / "a").walk() == []
    (root / "a b/é.bin").delete()
    (root / "a b/é.bin").delete()
    with pytest.raises(MissingFileError, match=r"é\.bin"):
        (root / "a b/é.bin").read()


def test_of_racing_creators_exactly_one_wins(storage):
    with ThreadPoolExecutor(6) as pool:
        for race in range(10):
            file = Location(storage) / f"race-{race}"
            won = list(pool.map(file.create, [b"%d" % number for number in range(6)]))
            assert won.count(True) == 1
            assert file.read() == b"%d" % won.index(True)


def test_concurrent_journal_appends_lose_nothing(storage):
    def append_five(_):
        journal = Journal(Location(storage), Count)
        for _ in range(5):
            journal.append("add", increment)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_five, range(4)))
    journal = Journal(Location(storage), Count)
    assert [entry.state.value for entry in journal.entries()] == list(range(1, 21))
    assert journal.newest().number == 19


def test_a_uri_alone_loads_the_checkpoint(storage, monkeypatch):
    write_run(storage, "first", [0.5, 0.1, 0.3])
    uri = keepbest.resolve("toy", storage).uri
    monkeypatch.setenv("KEEPBEST_STORAGE", "/somewhere/else")

    assert uri == f"{storage}/toy/runs/first/checkpoints/step-00000002"
    assert keepbest.resolve(uri + "/").state_dict("model")["bias"].item() == 2


def test_best_and_latest_survive_retention_and_the_rest_is_deleted(storage):
    run = write_run(storage, "first", [0.1, 0.5, 0.6], keep_best=1, keep_last=1)

    assert steps(run) == [1, 3]
    assert (run.folder / "checkpoints").names() == ["step-00000001", "step-00000003"]
    assert not unreferenced_files(run)


@pytest.mark.slow
def test_a_second_look_up_sees_what_another_process_added(storage):
    from tests.support.commands import command

    write_run(storage, "first", [0.5])
    assert keepbest.resolve("toy", storage).run == "first"
    script = f"from tests.support.stores import write_run; write_run({storage!r}, 'second', [0.1])"
    assert command("-c", script, program="python", PYTHONPATH=os.getcwd()).status == 0
    assert keepbest.resolve("toy", storage).run == "second"


def test_a_store_copied_to_any_fsspec_url_is_readable_but_not_writable(storage):
    write_run(storage, "first", [0.5, 0.2])
    for path in Location(storage).walk():
        fsspec.filesystem("memory").pipe_file(f"/copy/{path}", (Location(storage) / path).read())
    try:
        checkpoint = keepbest.resolve("toy", "memory://copy")
        assert checkpoint.uri.startswith("memory://copy/") and checkpoint.state_dict()["bias"].item() == 2
        with pytest.raises(InputError, match="not write there"):
            Writer("memory://copy", "second")
    finally:
        fsspec.filesystem("memory").rm("/copy", recursive=True)


def test_the_probe_leaves_nothing_behind(storage):
    check_writable(Location(storage) / "deep/er")
    assert not Location(storage).walk() and not os.path.exists(storage)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("./out", "/base/out"),
        ("~/out", "/home/someone/out"),
        ("file:///out/", "/out"),
        ("file:///my%20out", "/my out"),
        ("s3://bucket/out/", "s3://bucket/out"),
        ("S3://bucket//out", "s3://bucket/out"),
    ],
)
def test_each_spelling_of_a_storage_gives_one_complete_uri(given, expected, monkeypatch):
    from pathlib import Path

    monkeypatch.setenv("HOME", "/home/someone")
    assert absolute_uri(given, Path("/base")) == expected


@pytest.mark.parametrize("given", ["s3:/bucket/out", "s3://", "s3://bucket/../out", "", "s3://key:secret@bucket/out"])
def test_an_unusable_storage_is_refused_without_repeating_a_secret(given):
    with pytest.raises(InputError) as refusal:
        absolute_uri(given)
    assert "key:secret" not in str(refusal.value)


def test_a_variable_in_an_address_is_expanded_unless_something_is_stored_under_that_name(storage, monkeypatch):
    monkeypatch.setenv("STORE", storage)
    monkeypatch.setenv("WHO", "me")
    assert absolute_uri("${STORE}/$WHO") == absolute_uri(storage + "/${WHO}") == f"{storage}/me"
    (Location(storage) / "${WHO}/file").write([b"old"])
    assert absolute_uri(storage + "/${WHO}/toy") == storage + "/${WHO}/toy"


@pytest.mark.on("s3")
def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(InputError, match='bucket "no-such-bucket" does not exist'):
        check_writable(Location("s3://no-such-bucket/prefix"))


@pytest.mark.on("s3")
def test_missing_credentials_are_explained(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match=r"No usable S3 credentials.*AWS_ACCESS_KEY_ID"):
        keepbest.resolve("toy", bucket)


def test_an_endpoint_that_never_answered_is_bad_input(monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORE_RETRY_SECONDS", "0.1")
    with pytest.raises(InputError, match="Check AWS_ENDPOINT_URL"):
        keepbest.resolve("toy", "s3://keepbest/prefix")


@pytest.mark.slow
def test_a_server_that_ignores_conditions_is_not_written_to(servers, monkeypatch):
    from tests.support.s3 import Proxy

    with Proxy(servers.url("moto")) as proxy:
        proxy.rule = lambda method, path: "ignore conditions"
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        with pytest.raises(InputError, match="ignores If-None-Match"):
            check_writable(Location("s3://keepbest/careless"))


def test_a_refusal_is_not_mistaken_for_damage(bucket, proxy):
    checkpoint = keepbest.resolve(write_run(bucket, "first", [0.5]).latest.uri)
    proxy.rule = lambda method, path: 403 if "safetensors" in path else None
    with pytest.raises(StoreError, match="403"):
        checkpoint.state_dict()


def test_an_append_whose_answer_was_lost_counts_once(bucket, proxy):
    journal = Journal(Location(bucket), Count)
    verdicts = iter(["lose the answer"])
    proxy.rule = lambda method, path: next(verdicts, None) if method == "PUT" else None

    assert journal.append("add", increment).value == 1
    assert [method for method, _ in proxy.requests].count("PUT") == 2
    assert journal.newest().number == 0


def test_resolving_for_the_first_time_takes_two_requests_per_run_and_three_more(bucket, proxy):
    for number in range(4):
        write_run(bucket, f"run-{number}", [0.9, 0.8, 0.7, 0.6, 0.5, 0.4 - number / 10])
    proxy.requests.clear()

    assert keepbest.resolve("toy@best", bucket).run == "run-3"
    # The others are for the list of runs, the chosen leaderboard, and whether the winner is still there.
    assert len(proxy.requests) == 2 * 4 + 3
