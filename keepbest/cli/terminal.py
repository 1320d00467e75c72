"""What a person sees: one progress bar on a terminal, plain lines in a pipe. Results alone go to standard output."""

import contextlib
import json
import logging
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn
from rich.table import Column, Table
from rich.text import Text

from keepbest.system import logs


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def show_table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), indent: str = "") -> None:
    """Aligned, and never wrapped or cut, so that a URI can be copied whole."""
    lines = [[printable(str(cell)) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(lines[0]))] if lines else []
    for number, line in enumerate(lines):
        text = "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        bold = header and number == 0 and sys.stdout.isatty()
        print(f"{indent}\033[1m{text}\033[0m" if bold else indent + text)


def printable(text: str) -> str:
    """Text from a store must not be able to drive the terminal."""
    return "".join(character if character.isprintable() or character in "\n\t" else "?" for character in text)


class _Bar(Progress):
    table: Sequence[Sequence[str]] = ()
    metrics = ""

    def get_renderables(self) -> Iterable[Any]:
        if len(self.table) > 1:
            header, *rows = (
                [Text(printable(cell), no_wrap=True, overflow="ellipsis") for cell in row] for row in self.table
            )
            shown = Table(*map(Column, header), box=None, pad_edge=False)
            for row in rows:
                shown.add_row(*row)
            yield shown
        yield from super().get_renderables()
        if self.metrics:
            yield Text(f"  {self.metrics}", no_wrap=True, overflow="ellipsis")


class _Display(logging.Handler):
    def __init__(self, *, with_bar: bool) -> None:
        super().__init__(logging.INFO)
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._warnings: set[str] = set()
        self._bar: _Bar | None = None
        self._task = TaskID(0)
        self._scored: logs.Progress | None = None
        self.addFilter(logs.redacted)
        if not (with_bar and self._console.is_terminal):
            self.addFilter(logs.Occasionally())
            return
        self._bar = _Bar(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[speed]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=5,
        )
        self._task = self._bar.add_task("starting", total=None, speed="")
        self._bar.start()

    def emit(self, record: logging.LogRecord) -> None:
        update: logs.Progress | None = getattr(record, "progress", None)
        message = printable(record.getMessage())
        if update and self._bar:
            self._bar.table = update.table
            if self._bar.tasks[0].total != update.total or update.done < self._bar.tasks[0].completed:
                self._bar.reset(self._task, total=update.total, completed=update.done)  # A resume starts part-way.
                self._scored = None
            self._scored = update if update.scored else self._scored
            self._bar.metrics = printable(self._metrics(update))
            self._bar.update(self._task, description=update.count, completed=update.done, speed=update.speed)
        elif record.levelno < logging.WARNING:
            self._console.print(message)
        elif message not in self._warnings:  # Input is checked before the flow starts, and again in it.
            self._warnings.add(message)
            self._console.print(f"warning: {message}", style="yellow")

    def _metrics(self, update: logs.Progress) -> str:
        """The last scores stay in view, under their own step."""
        text, last = logs.format_metrics(update.metrics), self._scored
        if last is None or last.done == update.done:
            return text
        scores = {name: value for name, value in last.metrics.items() if not name.startswith("train_")}
        return f"{text}  (step {last.done}: {logs.format_metrics(scores)})".lstrip()

    def end(self) -> None:
        """Not `close`, which every handler gets whenever a library configures logging, as Prefect's import does."""
        if self._bar:
            self._bar.stop()


@contextlib.contextmanager
def messages(*, with_bar: bool = False) -> Iterator[None]:
    display = _Display(with_bar=with_bar)
    logs.log.setLevel(logging.INFO)
    logs.log.propagate = False
    logs.log.addHandler(display)
    try:
        yield
    finally:
        logs.log.removeHandler(display)
        display.end()


def stop_on_signals() -> None:
    """Both act as Ctrl-C does, even in a shell's background job, which starts with SIGINT ignored."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def send_chatter_to_file() -> None:
    """Call after importing Prefect, which sets up logging to the console."""
    handler = logging.StreamHandler(logs.log_stream())
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.captureWarnings(True)
    loggers = [logging.getLogger(), *logging.Logger.manager.loggerDict.values()]
    for logger in loggers:
        if isinstance(logger, logging.Logger) and logger is not logs.log:
            for console in [found for found in logger.handlers if isinstance(found, logging.StreamHandler)]:
                logger.removeHandler(console)
                logger.addHandler(handler)
    if not logging.getLogger().handlers:
        logging.getLogger().addHandler(handler)


def send_rays_chatter_to_file() -> None:
    """Ray's client logs to the console too, from its import on."""
    import ray.job_submission  # noqa: F401

    send_chatter_to_file()
