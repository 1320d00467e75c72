"""The home folder is closed to other accounts, and nothing else is."""

import itertools
import os

import pytest
import torch

import keepbest
from keepbest.errors import InputError
from keepbest.system.home import default_storage, home_folder
from keepbest.tracking.servers import passwords
from tests.support.commands import cli


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_HOME", str(place := tmp_path / "above/place"))
    return place


def mode(path):
    return path.stat().st_mode & 0o7777


def save(**options):
    with keepbest.open_run("toy/first", **options) as run:
        run.save(1, model=torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("first", "exists"),
    [*itertools.product([save, lambda: home_folder("mlflow/locks")], [False, True]), (lambda: cli("ls"), True)],
)
def test_the_home_is_closed_whoever_is_first(place, first, exists):
    if exists:
        (place / "logs").mkdir(parents=True)
    first()
    assert (mode(place), mode(place.parent)) == (0o700, 0o755)


def test_looking_makes_no_home_and_a_store_that_is_named_inside_it_makes_a_closed_one(place):
    cli("ls")
    assert not place.exists()
    save(storage=place / "store")
    assert mode(place) == 0o700


def test_the_default_home_is_closed_whatever_it_holds(tmp_path, monkeypatch):
    monkeypatch.delenv("KEEPBEST_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".keepbest/notes").mkdir(parents=True)
    default_storage()
    assert mode(tmp_path / ".keepbest") == 0o700


@pytest.mark.parametrize("kind", ["has other files", "is the user's home", "is like /tmp"])
def test_a_folder_with_other_purposes_stays_open_and_what_keepbest_puts_there_is_closed(place, monkeypatch, kind):
    (place / "store").mkdir(parents=True)
    if kind == "has other files":
        (place / "site").mkdir()
    elif kind == "is the user's home":
        monkeypatch.setenv("HOME", str(place))
    else:
        place.chmod(0o1777)
    before = mode(place)
    save()
    home_folder("mlflow/locks")
    assert mode(place) == before
    assert {"store", "mlflow"} <= {path.name for path in place.iterdir()}
    assert all(mode(path) == (0o755 if path.name == "site" else 0o700) for path in place.iterdir())


def test_a_store_elsewhere_follows_the_umask_even_behind_a_link(place, tmp_path):
    save(storage=tmp_path / "team")
    place.mkdir(parents=True, exist_ok=True)
    (place / "store").symlink_to(tmp_path / "team")
    (place / "other").touch()
    place.chmod(0o755)
    assert keepbest.runs("toy")
    assert {mode(path) for path in (tmp_path / "team", *(tmp_path / "team").rglob("*"))} == {0o755, 0o644}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_that_another_account_made_in_a_shared_home_is_refused(place):
    (place / "up").mkdir(parents=True)
    place.chmod(0o1777)
    os.chown(place / "up", 54321, -1)
    with pytest.raises(InputError, match="up belongs to another account"):
        passwords.renew_credentials()
    assert not list((place / "up").iterdir())
