"""The terminal, as every command prints to it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TimeRemainingColumn,
)


def program() -> list[str]:
    """How the user starts Playfield, for the commands that it suggests."""
    return ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else ["playfield"]


class Terminal(Console):
    """Prints text as it is, never as markup."""

    def __init__(self) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        # Ctrl-C also ends the `tee` that reads us, and the run must still save.
        self.quiet = True

    @contextmanager
    def bar(self, unit: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """A progress bar, as the function that advances it."""
        columns = BarColumn(), MofNCompleteColumn(), unit, TimeRemainingColumn()
        with Progress(*columns, console=self, transient=True, disable=not self.is_terminal) as bar:
            yield partial(bar.advance, bar.add_task("", total=total))
