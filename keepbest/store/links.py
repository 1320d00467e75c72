"""Symbolic links in a folder store. keepbest makes none, and what one points to is not the store's to remove."""

import os
import re
from pathlib import Path

from keepbest.store.location import Location

_RUNS_FOLDERS = re.compile(r"checkpoints(/step-\d{8,})?|shared|starts|heartbeats|curves|media|code|evaluations")


def real(place: Location) -> Location:
    return Location(os.path.realpath(place.uri)) if place.is_local else place


def is_link(place: Location) -> bool:
    return place.is_local and os.path.islink(place.uri)


def link_on_the_way(top: Location, path: str) -> Location | None:
    """The first link below `top` that leads to the folder at `path`, or is that folder."""
    parts = path.split("/") if path and top.is_local else []
    return next(filter(is_link, (top / "/".join(parts[: end + 1]) for end in range(len(parts)))), None)


def link_to_run(run: Location) -> Location | None:
    """The link by which a store reaches this run's journal. The store's own root may be one, and does not count."""
    experiment = run.parent.parent
    return link_on_the_way(experiment.parent, f"{experiment.name}/{run.parent.name}/{run.name}/journal")


def is_inside(place: Location, folder: Location) -> bool:
    return f"{place.uri}/".startswith(f"{folder.uri}/")


def is_another_runs(link: Location) -> bool:
    """For a link in a run's folder: whether it leads into the folder of another."""
    return (home := real(link).parent) != real(link.parent) and bool((home / "journal").names())


def links_in(folder: Location) -> list[Location]:
    """At any depth, and without following any."""
    try:
        entries = list(os.scandir(folder.uri)) if folder.is_local else []
    except OSError:  # What may not be listed is not removed either.
        return []
    inner = (links_in(folder / entry.name) for entry in entries if entry.is_dir(follow_symlinks=False))
    return [folder / entry.name for entry in entries if entry.is_symlink()] + [link for some in inner for link in some]


def linked_folders(run: Location) -> list[Location]:
    """The links that stand where a run has a folder."""
    return [link for link in links_in(run) if _RUNS_FOLDERS.fullmatch(link.uri[len(run.uri) + 1 :])]


def broken_links(folder: Location) -> list[Location]:
    """The folder itself or its entries, where one leads nowhere, as to a disk that is not mounted."""
    places = [folder, *(folder / name for name in folder.names())] if folder.is_local else []
    return [place for place in places if is_link(place) and not Path(place.uri).exists()]


def in_words(link: Location) -> str:
    return f"{link} is a link to {real(link)}"
