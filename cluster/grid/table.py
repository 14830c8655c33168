"""A grid shows a table of its runs: live in a terminal, as plain lines in a log, and whole at the
end."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.live import Live
from rich.text import Text

from playfield.cluster.grid.trial import TrialStatus
from playfield.cluster.terminal import Terminal
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.composed import Config
from playfield.replay.common.text import score_text

_LIVE_SECONDS, _LOG_SECONDS = 0.5, 60  # between two looks at the runs
_SPARE_LINES = 3  # of a screen: the heading, the counts and the cursor
_MIN_NAME_WIDTH = 12


class State(Enum):
    """Each run of a grid is in one of these states."""

    RUNNING = "running"
    STARTING = "starting"
    FAILED = "failed"
    STOPPED = "stopped"
    WAITING = "waiting"
    FINISHED = "finished"


@dataclass
class Row:
    """A row holds the latest figures of one run."""

    name: str
    config: Config
    state: State = State.WAITING
    done: Counters | None = None
    speed: float | None = None
    score: float | None = None
    eval_score: float | None = None

    def take_status(self, status: TrialStatus) -> None:
        """Take in what a run says while it trains."""
        if status.has_workers:
            self.state = State.RUNNING
        metrics = status.metrics
        self.done = _counters_in(metrics) or self.done
        self.speed = metrics.get(f"{self.config.unit}_per_second", self.speed)
        self.score = metrics.get("score", self.score)
        self.eval_score = metrics.get("eval_score", self.eval_score)

    def take_summary(self, summary: Mapping[str, Any], otherwise: State) -> None:
        """Take in how a run ended. Its state is `otherwise` unless it has finished."""
        self.state = State.FINISHED if summary.get("status") == "finished" else otherwise
        if done := _counters_in(summary):
            self.done = done
            self.speed = self.config.position(done) / done.seconds if done.seconds else None
        if isinstance(score := summary.get("training_score"), int | float):
            self.score = score
        # Release 0.1.0 wrote a training score there, if it had no evaluation.
        if summary.get("evaluation") and isinstance(score := summary.get("score"), int | float):
            self.eval_score = score

    def cells(self) -> list[str]:
        """Return the texts of its columns, after the name."""
        progress = steps = "-"
        if self.done:
            progress = f"{int(100 * self.config.progress(self.done))}%"
            steps = f"{self.config.position(self.done):,}"
        speed = "-" if self.speed is None else f"{self.speed:,.{1 if self.speed < 10 else 0}f}"
        scores = [self.score, self.eval_score]
        texts = ["-" if score is None else score_text(score) for score in scores]
        return [self.state.value, progress, steps, speed, *texts]


class Table:
    """The table shows its rows as they are whenever it is refreshed."""

    def __init__(self, rows: Sequence[Row], terminal: Terminal) -> None:
        self._rows = rows
        self._terminal = terminal
        unit = "updates" if all(row.config.offline for row in rows) else "steps"
        self._heading = ["state", "done", unit, f"{unit}/s", "score", "eval"]
        self._refreshed = time.monotonic()
        self._live = None
        if terminal.is_interactive:
            self._live = Live(console=terminal, auto_refresh=False, transient=True)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Keep the live table on the screen, and print the whole one afterwards."""
        with self._live or nullcontext():
            yield
        self._terminal.print(*self._lines(self._rows), self._counts())

    def log(self, line: str) -> None:
        """Print an event that the live table would show by itself."""
        if not self._live:
            self._terminal.print(line)

    def refresh(self) -> None:
        """Show the present figures, if it is time to."""
        if time.monotonic() - self._refreshed < (_LIVE_SECONDS if self._live else _LOG_SECONDS):
            return
        self._refreshed = time.monotonic()
        if self._live:
            lines = self.screen(*self._terminal.size)
            self._live.update(Text("\n".join(lines), no_wrap=True), refresh=True)
            return
        for row in self._rows:
            if row.state is State.RUNNING and row.done:
                _, progress, *figures = row.cells()
                named = map(" ".join, zip(self._heading[2:], figures, strict=True))
                self.log(f"{row.name}: {' | '.join([progress, *named])}")

    def screen(self, width: int, height: int) -> list[str]:
        """Return as much of the table as fits on a screen of this size."""
        room = max(1, height - _SPARE_LINES)
        shown = [self._rows[index] for index in sorted(self._by_interest()[:room])]
        hidden = len(self._rows) - len(shown)
        counts = self._counts() + (f" ({hidden:,} not shown)" if hidden else "")
        lines = [*self._lines(shown, width), counts]
        return [set_cell_size(line, width).rstrip() for line in lines]

    def _by_interest(self) -> list[int]:
        """Order the rows' indices: the runs that are going or have failed come first, and then
        their neighbours, which have just finished or are about to start."""
        states = [row.state for row in self._rows]
        front = states.index(State.WAITING) if State.WAITING in states else len(states)
        ranks = {State.RUNNING: 0, State.STARTING: 0, State.FAILED: 1}
        return sorted(range(len(states)), key=lambda n: (ranks.get(states[n], 2), abs(n - front)))

    def _lines(self, rows: Sequence[Row], width: int | None = None) -> list[str]:
        """Align the columns. With a `width`, the names give way so that the figures fit."""
        cells = [self._heading, *(row.cells() for row in rows)]
        state_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        figures = [
            "  ".join([state.ljust(state_width), *map(str.rjust, numbers, widths)])
            for state, *numbers in cells
        ]
        names = [row.name for row in rows]
        if width is not None:
            names = self._shortened(names, max(width - len(figures[0]) - 2, _MIN_NAME_WIDTH))
        names = ["run", *names]
        name_width = max(map(cell_len, names))
        pairs = zip(names, figures, strict=True)
        return [f"{set_cell_size(name, name_width)}  {rest}" for name, rest in pairs]

    def _shortened(self, names: list[str], width: int) -> list[str]:
        """Leave out the start that all runs share, and then if need be the middle."""
        if max(map(cell_len, names)) <= width:
            return names
        start = self._rows[0].name[: self._rows[0].name.rfind("-") + 1]
        while not all(row.name.startswith(start) for row in self._rows):
            start = start[: start.rfind("-", 0, -1) + 1]
        return [_without_middle(name.removeprefix(start), width) for name in names]

    def _counts(self) -> str:
        counts = Counter(row.state for row in self._rows)
        parts = [f"{counts[state]:,} {state.value}" for state in State if counts[state]]
        return f"{len(self._rows):,} run(s): {', '.join(parts)}"


def _without_middle(name: str, width: int) -> str:
    if cell_len(name) <= width:
        return name
    head = set_cell_size(name, width // 3).rstrip()
    tail = name
    while cell_len(head + tail) >= width:
        tail = tail[1:]
    return f"{head}…{tail}"


def _counters_in(figures: Mapping[str, Any]) -> Counters | None:
    """Return how far a line of metrics, or a summary, says that the run is."""
    try:
        return Counters(**{name: figures[name] for name in ("env_steps", "updates", "seconds")})
    except (KeyError, ValueError):
        return None
