"""Keeping one object one, where it lies both in loose state and in a `State` or an unchanged container.

Those are saved apart, or not at all. So a new object that is found in one is described by its path there, and a place
in a `State` whose object has a home elsewhere gets an entry that names that home.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from keepbest.checkpoint.digest import MUTABLE, is_container, outline
from keepbest.checkpoint.items import State
from keepbest.checkpoint.merging import entries_of, shared_containers
from keepbest.state.description import Describer, Description
from keepbest.state.snapshot import join, subscripts


class Links:
    def __init__(self, items: Mapping[str, Any]) -> None:
        """`items` are by their paths."""
        self.objects: list[Any] = []  # The arrays and objects in the `State`s.
        self.shared: set[int] = set()  # The ids of those, and of the containers that something else holds too.
        self._values: list[tuple[str, str, Any, bool]] = []
        for path, item in items.items():
            for name, value in vars(item).items() if isinstance(item, State) else ():
                objects = outline(value).objects
                inner = [*objects, *shared_containers(value)]
                self.objects += objects
                self.shared.update(map(id, [value] * (type(value) in MUTABLE) + inner))
                self._values.append((path, name, value, bool(inner)))

    def entries(self, describer: Describer, known: Mapping[int, str], unchanged: Mapping[str, Any]) -> dict[str, Any]:
        """Call once all loose state is described. `unchanged` has the containers that a resume will make, by path."""
        views = {
            id(array): view for array in self.objects if id(array) not in known and (view := describer.view(array))
        }
        homes, wanted = dict(known), self.shared | describer.new.keys()
        for path, container in unchanged.items() if wanted else ():
            found = wanted.intersection(map(id, shared_containers(container))) - homes.keys()
            homes |= {key: path + rest for key, rest in subscripts(found, container)} if found else {}

        links: dict[str, Any] = {}

        def linked(path: str, value: Any, has_inner: bool = True) -> Description | None:
            """What belongs at this place, unless the `State`'s own restore puts that there."""
            if id(value) in views:
                return views[id(value)]
            if id(value) in self.shared and homes.setdefault(id(value), path) != path:
                return ["at", homes[id(value)]]
            parts = list(_parts(value)) if has_inner else []
            made = [linked(path + step, inner) for step, inner in parts]
            if not isinstance(value, tuple):
                links.update(_entry(path, step, one) for (step, _), one in zip(parts, made, strict=True) if one)
            elif any(made) and type(value) is tuple:
                return ["tuple", [one or ["at", path + step] for (step, _), one in zip(parts, made, strict=True)]]
            return None

        for path, name, value, has_inner in self._values:
            if made := linked(join(path, name), value, has_inner):
                links.update([_entry(path, name, made)])
        for key in describer.new.keys() & homes.keys():
            describer.place(key, homes[key])
        return links


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    for position, (_, inner) in enumerate(entries_of(value) if is_container(type(value)) else ()):
        yield f"[#{position}]", inner


def _entry(parent: str, step: str, made: Description) -> tuple[str, dict[str, Any]]:
    path = parent + step if step.startswith("[") else join(parent, step)
    return path, {"parent": parent, "name": step, "made": made, "link": True}
