"""A run reports as it goes, in the terminal and to its loggers."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
)

from playfield.actors.evaluation import Evaluation
from playfield.cluster.driver.every import Every
from playfield.cluster.metrics.loggers import POSITION, JsonLinesLogger, Logger, TensorBoardLogger
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.terminal import Terminal
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.composed import Config
from playfield.replay.common.stopwatch import Spent
from playfield.replay.common.text import score_text

_RESTARTS = ("actor_restarts", "shard_restarts", "learner_restarts")
# A plug-in's metric of such a name gets a prefix.
_OURS = {*POSITION, *_RESTARTS, "episodes", "lost_episodes", "score", "top_score", "eval_score"}
_OURS |= {"steps_per_second", "updates_per_second"}
_RATE_SECONDS = 30  # speeds are taken over this long


class Monitor:
    """The monitor gathers the workers' reports into lines of metrics, and gives each to the
    loggers."""

    def __init__(
        self,
        config: Config,
        counters: Counters,
        run: RunFolder,
        terminal: Terminal,
        loggers: Sequence[Logger] = (),
    ) -> None:
        """`loggers` come beside those of the run's own files, and are not closed here."""
        self._config = config
        self._counters = counters
        self._run = run
        self._terminal = terminal
        self._loggers = list(loggers)
        self._logged = counters.seconds
        self._time_to_log = Every(config.log_every_seconds, counters.seconds)
        self._history = deque([(counters.seconds, counters.env_steps, counters.updates)])
        self._busy: dict[str, float] = defaultdict(float)
        self._values: dict[str, list[float]] = defaultdict(list)
        self._progress = 0.0
        self._loss = math.nan
        self._said: set[str] = set()
        self.phase = ""
        self.held_out: dict[str, float] = {}  # the latest figures
        self._bar = Progress(
            BarColumn(12),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=terminal,
            auto_refresh=False,
            transient=True,
            disable=not terminal.is_terminal,
        )
        self._task = self._bar.add_task("", total=1)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the run's log files open, and the live view on the screen."""
        first_step = self._config.position(self._counters) + 1
        files = (
            JsonLinesLogger(self._run.metrics_file, self.say),
            TensorBoardLogger(self._run.path, first_step),
        )
        self._loggers[:0] = files
        try:
            with self._bar:
                yield
        finally:
            for file in files:
                file.close()

    def filmed(self, path: Path) -> None:
        """Pass on the video of an evaluation."""
        for logger in self._loggers:
            logger.video(path)

    def say(self, text: str) -> None:
        """Print a line above the live view."""
        self._terminal.print(text)

    def say_once(self, notices: Iterable[str]) -> None:
        """Print each of the workers' notices, unless some worker has given it before."""
        for notice in notices:
            if notice not in self._said:
                self._said.add(notice)
                self.say(notice)

    def note(self, role: str, spent: Spent, values: dict[str, float], among: int = 1) -> None:
        """Count one call's work, by one `among` the workers of this role that report."""
        for part, seconds in spent.seconds.items():
            self._busy[f"{role}_{part}"] += seconds / among
            self._busy[f"{role}_busy"] += seconds / among
        self._busy["essential_cores"] += spent.essential_cpu_seconds
        values = _finite(values)
        self._loss = values.get("loss", self._loss)
        for name, value in values.items():
            self._values[f"{role}_{name}" if name in _OURS else name].append(value)

    def tick(self, progress: float) -> None:
        """Refresh the live view, and write a line of metrics if one is due."""
        counters, history = self._counters, self._history
        self._progress = progress
        if counters.seconds - history[-1][0] >= 0.5:
            history.append((counters.seconds, counters.env_steps, counters.updates))
            while len(history) > 2 and counters.seconds - history[0][0] > _RATE_SECONDS:
                history.popleft()
            self.show(self._status())
        if self._time_to_log(counters.seconds):
            self.log()

    def show(self, status: str) -> None:
        """Set the text of the live line."""
        self._bar.update(self._task, completed=self._progress, description=status, refresh=True)

    def log(self) -> None:
        """Write a line of metrics: the means since the last one."""
        counters = self._counters
        if not self._values:
            return
        steps_per_second, updates_per_second = self._rates()
        row = {"steps_per_second": steps_per_second, "updates_per_second": updates_per_second}
        row |= counters.model_dump(include={"episodes", "lost_episodes", *_RESTARTS})
        if counters.recent_scores:
            row |= {
                "score": fmean(counters.recent_scores),
                "top_score": max(counters.recent_scores),
            }
        row |= {name: fmean(values) for name, values in self._values.items()}
        elapsed = max(counters.seconds - self._logged, 1e-9)
        self._write(row | {name: seconds / elapsed for name, seconds in self._busy.items()})
        self._logged = counters.seconds
        self._values.clear()
        self._busy.clear()
        if not self._terminal.is_terminal:
            self.say(f"{self._progress:4.0%} {self._status()}")

    def evaluated(self, at: Counters, result: Evaluation) -> None:
        """Report the evaluation of the checkpoint that was saved `at` these counters."""
        position = {"eval_env_steps": at.env_steps, "eval_updates": at.updates}
        each = {f"eval_score_{name.replace(' ', '_')}": m for name, m in result.means.items()}
        self._write({"eval_score": result.mean} | each | position, at)
        self.say(f"Evaluation at {self._config.position(at):,} {self._config.unit}: {result}")

    def validated(self, held_out: dict[str, float]) -> None:
        """Report the learner's figures for the held-out data, if there are any."""
        if held_out:
            self.held_out = _finite(held_out)
            self._write(held_out)
            figures = (f"{name.replace('_', ' ')} {value:.3f}" for name, value in held_out.items())
            self.say(f"After {self._counters.updates:,} updates: {', '.join(figures)}")

    def _write(self, row: dict[str, float], at: Counters | None = None) -> None:
        """A logger's step is that of `at`, if the figures are not about the present."""
        scalars = {name: getattr(self._counters, name) for name in POSITION} | _finite(row)
        for logger in self._loggers:
            logger.write(self._config.position(at or self._counters), scalars)

    def _rates(self) -> tuple[float, float]:
        """Return the recent steps a second and updates a second."""
        counters = self._counters
        seconds, steps, updates = self._history[0]
        elapsed = max(counters.seconds - seconds, 1e-9)
        return (counters.env_steps - steps) / elapsed, (counters.updates - updates) / elapsed

    def _status(self) -> str:
        config, counters = self._config, self._counters
        done = config.position(counters)
        steps_per_second, updates_per_second = self._rates()
        speed = updates_per_second if config.offline else steps_per_second
        left = 60 * (config.minutes or math.inf) - counters.seconds
        if config.steps and speed:
            left = min(left, (config.steps - done) / speed)
        score = score_text(fmean(counters.recent_scores)) if counters.recent_scores else "-"
        time_left = timedelta(seconds=round(max(left, 0))) if left < 1e9 else "-"
        decimals = 1 if speed < 100 else 0
        parts = [
            self.phase,
            f"loss {self._loss:.3f}" if config.offline else f"score {score}",
            f"{done:,} {config.unit}",
            f"{speed:,.{decimals}f} {config.unit}/s",
            f"{time_left} left",
        ]
        return " | ".join(filter(None, parts))


def _finite(values: dict[str, float]) -> dict[str, float]:
    """Leave out what JSON cannot hold, such as the gradient's norm in a step that fp16 skipped."""
    return {name: value for name, value in values.items() if math.isfinite(value)}
