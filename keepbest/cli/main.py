"""The commands, and their exit status: 0 done, 2 bad input, 3 a model that is not good enough, 1 any other failure."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Group, Parameter

from keepbest import __version__
from keepbest.cli import (
    doctor,
    import_export,
    jobs,
    ls,
    nightly,
    plot,
    promotion,
    rank,
    setup,
    show,
    sweep,
    terminal,
    up,
    upkeep,
)
from keepbest.errors import InputError, KeepbestError
from keepbest.system.secrets import redact
from keepbest.system.startup import SAME_HASHES, collect_rarely
from keepbest.system.stopping import has_abandoned_work

app = App(
    name="keepbest",
    help="Train in one job. In another, ask for the best checkpoint by name and evaluate it.",
    help_format="plaintext",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)
_GROUPS = {
    "Run": (jobs.demo, jobs.check, jobs.train, jobs.evaluate, jobs.predict),
    "Search": (sweep.sweep, sweep.average),
    "Decide": (rank.rank, promotion.compare, promotion.promote),
    "Night after night": (nightly.retrain, nightly.monitor, nightly.backfill),
    "Look": (ls.ls, show.resolve, show.show, plot.plot, show.diff, show.verify),
    "Move": (import_export.import_, import_export.export, import_export.copy),
    "Look after": (upkeep.du, upkeep.rm, upkeep.gc, upkeep.repair, upkeep.tag),
    "Operate": (setup.init, up.up, up.env, doctor.doctor, setup.sync),
}
for _title, _commands in _GROUPS.items():
    _group = Group.create_ordered(_title)
    for _position, _command in enumerate(_commands):
        app.command(_command, group=_group, sort_key=_position)


def run(arguments: Sequence[str], *, debugged: bool = False) -> int:
    def fail(message: str, status: int) -> int:
        message = redact(message)
        print(f"error: {terminal.printable(message)}", file=sys.stderr)
        if "--json" in arguments:
            terminal.show_json({"error": message})
        return status

    try:
        command, bound, _ = app.parse_args(list(arguments), exit_on_error=False, print_error=False)
        status = command(*bound.args, **bound.kwargs)
        sys.stdout.flush()
        return int(status or 0)
    except CycloptsError as error:
        known = arguments[0] + " " if arguments and arguments[0] in app else ""
        return fail(f'{error} See "keepbest {known}--help".', 2)
    except KeepbestError as error:
        if debugged and error.__cause__:  # So that the debugger stops in the user's own frame.
            raise error.__cause__ from None
        return fail(error.details or str(error), 2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:  # As in `keepbest ls | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "TerminationSignal":
            return fail("Stopped.", 1)
        raise
    return 0


def main() -> None:
    _start_again_with_fixed_hashes()
    collect_rarely()
    atexit.register(gc.freeze)  # Python would search all of its libraries' objects for garbage, three times over.
    status = run(sys.argv[1:], debugged="bdb" in sys.modules)  # Asked now, as torch imports it too.
    if has_abandoned_work.is_set():
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def _start_again_with_fixed_hashes() -> None:
    """This process will be a worker, and Python reads the setting only as it starts. Not under another program."""
    started = sys.orig_argv[1:]
    is_plain = started == sys.argv or started[:2] == ["-m", "keepbest"]
    if (
        is_plain
        and ("--inline" in sys.argv or sys.argv[1:2] == ["check"])
        and not SAME_HASHES.keys() <= set(os.environ)
    ):
        os.execve(sys.executable, [sys.executable, *started], SAME_HASHES | dict(os.environ))
