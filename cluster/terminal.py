"""Every command prints to the terminal through this class."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TimeRemainingColumn,
)

from playfield.replay.common.text import printable


class _Output:
    """A stream that never fails. A closed terminal, a `tee` that Ctrl-C has ended or a log on a
    full disk must not keep a run from saving."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


class Terminal(Console):
    """The terminal prints text as it is, never as markup or escapes, and without secrets."""

    def __init__(self, stream: TextIO | None = None, quiet: bool = False) -> None:
        super().__init__(
            file=cast(TextIO, _Output(stream or sys.stdout)),
            quiet=quiet,
            force_terminal=False if quiet else None,  # a live view would take over the streams
            force_jupyter=False,
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
        )

    def print(self, *lines: Any, **options: Any) -> None:
        """Print each text as a line of its own."""
        if self.quiet or not lines:
            return
        safe = (printable(line) if isinstance(line, str) else line for line in lines)
        options.setdefault("sep", "\n")
        super().print(*safe, **options)

    @contextmanager
    def bar(self, unit: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """Show a progress bar, and yield the function that advances it."""
        columns = BarColumn(), MofNCompleteColumn(), unit, TimeRemainingColumn()
        with Progress(*columns, console=self, transient=True, disable=not self.is_terminal) as bar:
            yield partial(bar.advance, bar.add_task("", total=total))
