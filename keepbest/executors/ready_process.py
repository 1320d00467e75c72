"""The process that `keepbest up` keeps ready. It has done a driver's imports, and runs no job itself."""

import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from keepbest.executors import preloading
from keepbest.executors.launch.ready import confines, path_folders, read_by_imports, socket_path
from keepbest.system import forks
from keepbest.system.home import home


class _Imports:
    """What the imports looked for, found or not, and so whether a new process would import the same."""

    def __init__(self) -> None:
        self._sought = {"sitecustomize", "usercustomize", *(name.partition(".")[0] for name in sys.modules)}
        self._began, self.folders = time.time(), path_folders(os.environ)
        sys.meta_path.insert(0, self)
        self.can_fork = preloading.preload()
        sys.meta_path.remove(self)
        self._found = self._found_in(self.folders)
        files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        # A package that is installed later changes the folder that it goes into.
        paths = [*files, *(folder for folder in sys.path if folder not in self.folders)]
        self._paths = [path for path in paths if isinstance(path, str) and os.path.exists(path)]

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._sought.add(name.partition(".")[0])

    def would_be_the_same(self, folders: list[str]) -> bool:
        try:
            is_untouched = all(os.stat(path).st_ctime < self._began for path in self._paths)
        except OSError:
            return False
        return is_untouched and self._found_in(folders) == self._found

    def _found_in(self, folders: list[str]) -> set[object]:
        """With the distributions there, since a library may load their plug-ins as it is imported."""
        PathFinder.invalidate_caches()
        specs = (PathFinder.find_spec(name, folders) for name in self._sought)
        distributions = (found for folder in folders for found in Path(folder).glob("*.dist-info"))
        return {*((spec.name, spec.origin) for spec in specs if spec), *distributions}


def main() -> None:
    path, variables, own = socket_path(), read_by_imports(os.environ), confines()
    imports = _Imports()

    def admits(given: dict[str, str], job: dict[str, Any]) -> bool:
        if job["confines"] != own:
            print("A job has another Python or other limits than keepbest up, so it does its own imports.")
            return False
        differing = sorted({name for name, _ in read_by_imports(given).items() ^ variables.items()})
        if not differing and imports.would_be_the_same(job["folders"]):
            return imports.can_fork
        print(f"A job does its own imports, since these differ: {', '.join(differing) or 'the installed files'}.")
        path.unlink(missing_ok=True)  # Jobs do not wait while this process gets ready for the like of that one.
        needed = {"KEEPBEST_HOME": str(home()), "PYTHONPATH": os.pathsep.join(job["folders"])}
        os.execve(sys.executable, sys.orig_argv, read_by_imports(given) | needed)

    job = forks.serve(forks.listen(str(path)), admits, new_session=True)
    sys.path[:] = job["folders"] + [folder for folder in sys.path if folder not in imports.folders]
    preloading.draw_apart()
    from keepbest.executors import driver  # Not earlier, or its imports would go unnoted.

    driver.main()


if __name__ == "__main__":
    main()
