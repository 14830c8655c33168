"""A run reports as it goes, in the terminal and to its loggers."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from playfield.actors.actor import FinishedEpisode
from playfield.actors.evaluation import Evaluation
from playfield.cluster.driver.every import Every
from playfield.cluster.metrics.live import LiveView
from playfield.cluster.metrics.loggers import JsonLinesLogger, Logger, TensorBoardLogger
from playfield.cluster.metrics.names import POSITION
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.terminal import Terminal
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.composed import Config
from playfield.replay.common.stopwatch import Spent

_RESTARTS = ("actor_restarts", "shard_restarts", "learner_restarts")
# A plug-in's metric of such a name gets a prefix.
_OURS = {*POSITION, *_RESTARTS, "episodes", "lost_episodes", "score", "top_score", "eval_score"}
_OURS |= {"steps_per_second", "updates_per_second", "episode_length", "eval_env_steps"}
_LINES_IN_A_BUDGET = 50  # at the least, so that a short run has a curve too
MAX_INFO_NAMES = 100  # whose means are metrics; scores.jsonl has all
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
        steps_between_lines = (config.steps or math.inf) / _LINES_IN_A_BUDGET
        self._step_to_log = Every(steps_between_lines, config.position(counters))
        self._history = deque([(counters.seconds, counters.env_steps, counters.updates)])
        self._busy: dict[str, float] = defaultdict(float)
        self._values: dict[str, list[float]] = defaultdict(list)
        self._progress = 0.0
        self._said: set[str] = set()
        self._is_unsaid = False  # whether a line of metrics has come since the last printed line
        self._scores_file = JsonLinesLogger(run.scores_file, self.say)
        self._episodes: list[dict[str, float]] = []  # that are not in that file yet
        self._info_names: set[str] = set()
        self._view = LiveView(terminal, run.metrics())
        self.phase = ""
        self.held_out: dict[str, float] = {}  # the latest figures

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the run's log files open, and the live view on the screen."""
        position = self._config.position(self._counters)
        files = (
            JsonLinesLogger(self._run.metrics_file, self.say),
            TensorBoardLogger(self._run.path, first_step=position + 1 if position else 0),
        )
        self._loggers[:0] = files
        try:
            with self._view.bar:
                yield
        finally:
            self._write_episodes()
            for file in (*files, self._scores_file):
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
        self._view.loss = values.get("loss", self._view.loss)
        for name, value in values.items():
            self._values[f"{role}_{name}" if name in _OURS else name].append(value)

    def played(self, episodes: Iterable[FinishedEpisode]) -> None:
        """Log the episodes that ended in a call whose steps are about to be counted."""
        counters = self._counters
        for step, score, length, info in episodes:
            row = {"env_steps": counters.env_steps + step, "seconds": round(counters.seconds, 3)}
            row |= {"score": score, "length": length}
            self._values["episode_length"].append(length)
            for name, value in info.items():
                row[f"info_{name}"] = value
                if len(self._info_names) < MAX_INFO_NAMES:
                    self._info_names.add(name)
                if name in self._info_names:
                    self._values[f"info_{name}"].append(value)
            self._episodes.append(row)

    def tick(self, progress: float) -> None:
        """Refresh the live view, and write a line of metrics if one is due."""
        counters, history = self._counters, self._history
        self._progress = progress
        if counters.seconds - history[-1][0] >= 0.5:
            history.append((counters.seconds, counters.env_steps, counters.updates))
            while len(history) > 2 and counters.seconds - history[0][0] > _RATE_SECONDS:
                history.popleft()
            self.show(self._status())
            self._write_episodes()
        if self._step_to_log(self._config.position(counters)):
            self._write_means()
        if self._time_to_log(counters.seconds):
            self.log()

    def show(self, status: str) -> None:
        """Redraw the live view, with this text above the latest results."""
        if self._terminal.is_terminal:
            self._view.show(self._progress, status, self._results(with_trend=True))

    def log(self) -> None:
        """Write a line of metrics. Where there is no live view, print its text."""
        self._write_means()
        if self._is_unsaid and not self._terminal.is_terminal:
            parts = self._results(with_trend=False), self._status()
            self.say(f"{self._progress:4.0%} {' | '.join(filter(None, parts))}")
        self._is_unsaid = False

    def _write_episodes(self) -> None:
        if self._episodes:
            self._scores_file.write_all(self._episodes)
            self._episodes.clear()

    def _write_means(self) -> None:
        """Write a line of metrics: the means since the last one."""
        counters = self._counters
        self._write_episodes()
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
        self._is_unsaid = True

    def evaluated(self, at: Counters, result: Evaluation) -> None:
        """Report the evaluation of the weights that the run had `at` these counters."""
        position = {f"eval_{name}": getattr(at, name) for name in POSITION}
        each = {f"eval_score_{name.replace(' ', '_')}": m for name, m in result.means.items()}
        episodes = len(result.scores) // self._config.players
        self._write({"eval_score": result.mean, "eval_episodes": episodes} | each | position, at)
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
        self._view.take(scalars)
        for logger in self._loggers:
            logger.write(self._config.position(at or self._counters), scalars)

    def _rates(self) -> tuple[float, float]:
        """Return the recent steps a second and updates a second."""
        counters = self._counters
        seconds, steps, updates = self._history[0]
        elapsed = max(counters.seconds - seconds, 1e-9)
        return (counters.env_steps - steps) / elapsed, (counters.updates - updates) / elapsed

    def _results(self, with_trend: bool) -> str:
        scores = self._counters.recent_scores
        return self._view.results(fmean(scores) if scores else None, with_trend)

    def _status(self) -> str:
        config, counters = self._config, self._counters
        done = config.position(counters)
        steps_per_second, updates_per_second = self._rates()
        speed = updates_per_second if config.offline else steps_per_second
        left = 60 * (config.minutes or math.inf) - counters.seconds
        if config.steps and speed:
            left = min(left, (config.steps - done) / speed)
        time_left = timedelta(seconds=round(max(left, 0))) if left < 1e9 else "-"
        decimals = 1 if speed < 100 else 0
        parts = [
            self.phase,
            f"{done:,} {config.unit}",
            f"{speed:,.{decimals}f} {config.unit}/s",
            f"{time_left} left",
        ]
        return " | ".join(filter(None, parts))


def _finite(values: dict[str, float]) -> dict[str, float]:
    """Leave out what JSON cannot hold, such as the gradient's norm in a step that fp16 skipped."""
    return {name: value for name, value in values.items() if math.isfinite(value)}
