"""One stretch of training, from starting the workers to the summary."""

import shlex
import time
import traceback
from contextlib import ExitStack, suppress
from statistics import fmean
from typing import Any

from actors.evaluation import Evaluation
from actors.interfaces import EnvSpec, Weights
from actors.recording import header_of, recording
from cluster.backend import Backend
from cluster.curve import plot_curve
from cluster.driver import Driver
from cluster.introduction import introduce
from cluster.judge import Judge
from cluster.monitor import Monitor
from cluster.origins import parent_of
from cluster.placement import make_plan
from cluster.rounds import make_pace
from cluster.run_folder import RunFolder
from cluster.sharing import offer, share
from cluster.signals import deferred_signals
from cluster.terminal import Terminal, program
from cluster.time_use import bottleneck, describe_time, time_shares
from cluster.workers import MAX_LOSSES_IN_A_ROW, Data, Workers
from learners.algorithm import ReplayNeeds, RoundsNeeds
from learners.checkpoint import Checkpoint, Counters
from learners.config import RunConfig
from learners.offline import DatasetConfig
from learners.registry import ALGORITHMS
from learners.teacher import Teacher
from replay.errors import InputError, PlayfieldError, WorkerLostError, describe

CONCLUSION = " of training. Saved "  # printed before the workers end
# Going back to a checkpoint does not undo these.
_TALLIES = {"incarnation", "actor_restarts", "shard_restarts", "learner_restarts", "lost_seconds"}


class Training:
    def __init__(
        self,
        config: RunConfig,
        spec: EnvSpec,
        frame_bytes: float,
        backend: Backend,
        run: RunFolder,
        terminal: Terminal,
        teacher: Teacher | None = None,
    ) -> None:
        self._teacher = teacher
        self._needs = ALGORITHMS[config.algo].needs(config, spec)
        self._plan = make_plan(
            config, self._needs, frame_bytes, backend.nodes(), backend.is_cluster
        )
        kept = self._plan.shards if isinstance(self._needs, ReplayNeeds) else None
        self._config = config.model_copy(update={"shards": kept})  # a saved replay needs as many
        self._spec, self._backend, self._run, self._terminal = spec, backend, run, terminal
        self._facts: dict[str, Any] = {}  # for the summary

    def run(self, locked: bool = False, checkpoint: Checkpoint | None = None) -> int:
        """Returns the exit code. `locked` says that the caller has the folder, and its lock."""
        config, run = self._config, self._run
        self._counters = checkpoint.manifest.counters.model_copy() if checkpoint else Counters()
        with ExitStack() as stack:
            self._data = self._share_data()
            stack.callback(self._close_workers)
            weights = self._start_workers(checkpoint)
            self._workers.wait_for_actors()
            if not locked:  # made this late, a start that fails leaves no folder behind
                run.check_unused()
            if place := self._data.record_place:
                header = header_of(
                    config, self._spec, f"{config.algo} training, seed {config.seed}"
                )
                stack.enter_context(recording(place, header, resuming=locked))
            if not locked:
                stack.enter_context(run.lock())
            run.write_config(config)
            if checkpoint:
                run.abandon_after(checkpoint)
            lines = introduce(
                config, self._plan, run, self._data, self._facts["learner"], checkpoint
            )
            self._terminal.print(*lines, sep="\n")
            signals = stack.enter_context(deferred_signals())
            try:
                final, evaluation = self._train_through_losses(weights, signals)
            except Exception as error:
                raise self._failure(error) from error
            self._conclude("interrupted" if signals else "finished", final, evaluation)
            return 128 + signals[0] if signals else 0

    def _share_data(self) -> Data:
        config, place, dataset = self._config, self._config.record, None
        if isinstance(self._needs, RoundsNeeds):
            place = place or str(self._run.path / "dataset")
        if isinstance(config, DatasetConfig) and config.dataset:
            dataset = offer(config.dataset, share(self._backend, "dataset", config.dataset))
        record = share(self._backend, "record", place) if place else None
        return Data(place, record, dataset, self._teacher)

    def _start_workers(self, checkpoint: Checkpoint | None, again: bool = False) -> Weights | None:
        """Returns the weights that actors are to start with."""
        plan, counters = self._plan, self._counters
        self._workers = Workers(
            self._backend, self._config, self._spec, plan, counters, self._data, again
        )
        learner = self._workers.wait_until_ready()
        self._facts = {"actors": plan.actors, "shards": plan.shards, "learner": learner}
        if checkpoint:
            weights = self._workers.restore(checkpoint)
            return weights if counters.updates or self._config.parent else None
        parent = parent_of(self._config)
        return self._workers.restore_learner(parent) if parent else None

    def _close_workers(self) -> None:
        if workers := vars(self).pop("_workers", None):
            workers.close()

    def _train_through_losses(
        self, weights: Weights | None, signals: list[int]
    ) -> tuple[Checkpoint, Evaluation | None]:
        """A lost learner takes the whole run back to its last checkpoint, as `resume` would: the
        replay, the counters and the schedules then still belong to the weights."""
        losses, last, lost_at = 0, None, None
        while True:
            try:
                if lost_at is not None:
                    try:
                        weights = self._start_workers(last, again=True)
                    finally:
                        self._counters.lost_seconds += time.monotonic() - lost_at
                return self._train(weights, signals)
            except WorkerLostError as error:
                saved, lost_at = self._run.latest(), time.monotonic()
                losses = 1 + losses * ((saved and saved.path) == (last and last.path))
                if losses >= MAX_LOSSES_IN_A_ROW:
                    raise PlayfieldError(f"{error} ({losses} times in a row)") from error
                if signals:
                    raise
                self._terminal.print(
                    f"{error}; going back to {saved.path if saved else 'the start'}"
                )
                self._close_workers()
                self._go_back_to(last := saved)

    def _go_back_to(self, checkpoint: Checkpoint | None) -> None:
        now, then = self._counters, checkpoint.manifest.counters if checkpoint else Counters()
        self._counters = then.model_copy(update=now.model_dump(include=_TALLIES))
        self._counters.learner_restarts += 1
        self._counters.lost_seconds += now.seconds - then.seconds

    def _train(
        self, weights: Weights | None, signals: list[int]
    ) -> tuple[Checkpoint, Evaluation | None]:
        config, plan, counters, run = self._config, self._plan, self._counters, self._run
        run.reset_reports(counters.seconds)
        pace = make_pace(config, self._needs, plan.seats, counters, plan.most_updates_per_call)
        if config.steps and config.steps <= pace.warmup:
            self._terminal.print(
                f"Nothing is learned in the first {pace.warmup:,} steps, the warm-up"
            )
        monitor = Monitor(config, counters, run, self._terminal, self._backend.report)
        judge = Judge(config, self._workers, run, monitor)
        driver = Driver(config, self._backend, self._workers, pace, counters, run, judge, monitor)
        if weights is not None and plan.actors:
            driver.publish(weights)
        with monitor.running():
            final = driver.train(interrupted=lambda: bool(signals))
            judge.result = None
            if not signals:
                monitor.show("evaluating")
                judge.start(final, film=config.video)
                self._label_episodes(signals)
            while judge.futures() and not signals:
                judge.take_in(self._backend.wait(judge.futures(), timeout=0.5))
        self._facts |= monitor.held_out
        return final, judge.result

    def _label_episodes(self, signals: list[int]) -> None:
        rows: list[dict[str, Any]] = []
        while not signals and (more := self._workers.label_more()):
            rows += more
        if rows and not signals and isinstance(self._config, DatasetConfig):
            self._run.write_episodes(rows)
            self._terminal.print(*self._config.remarks_on_labels(rows), sep="\n")

    def _conclude(self, status: str, final: Checkpoint, evaluation: Evaluation | None) -> None:
        counters, say = self._counters, self._terminal.print
        shares = time_shares(self._run.metrics())
        self._facts |= {"time": shares, "bottleneck": " ".join(bottleneck(shares) or ()) or None}
        self._run.write_summary(self._summary(status, evaluation))
        try:
            plot_curve(self._run, self._config)
        except ImportError as error:
            say(f"No learning curve: {error}")
        self._run.sync()
        if self._config.parent and not counters.episodes:
            say("No game ended, so the agent has learned nothing from its own play")
        if isinstance(self._needs, RoundsNeeds) and counters.phase < len(self._needs.phases) - 1:
            say(f"The run ended before its first {self._needs.phases[-1].name} phase")
        for line in describe_time(shares):
            say(line)
        played = "" if self._config.offline else f"{counters.env_steps:,} steps and "
        say(
            f"{status.title()} at {played}{counters.updates:,} updates, "
            f"after {counters.seconds:,.0f} s{CONCLUSION}{final.path}"
        )
        if status == "interrupted":
            say(f"To go on: {shlex.join([*program(), 'resume', self._run.place])}")

    def _summary(self, status: str, evaluation: Evaluation | None) -> dict[str, Any]:
        scores = self._counters.recent_scores
        training_score = fmean(scores) if scores else None
        inner = {
            "recent_scores",
            "incarnation",
            "weights_version",
            "refill_steps",
            "phase",
            "phase_start",
        }
        return {
            "status": status,
            **self._counters.model_dump(exclude=inner),
            "score": evaluation.mean if evaluation else training_score,
            "training_score": training_score,
            "evaluation": evaluation and evaluation.as_json(),
            "protocol": self._spec.protocol,
            **self._facts,
        }

    def _failure(self, error: Exception) -> PlayfieldError:
        """One line for the user; the traceback goes to the run folder."""
        cause, run = describe(error), self._run
        kept = (
            "the last checkpoint is kept" if run.checkpoint_names() else "no checkpoint was saved"
        )
        with suppress(OSError, PlayfieldError):  # a full disk must not hide the cause
            run.error_file.write_text("".join(traceback.format_exception(error)))
            run.write_summary(self._summary("failed", None) | {"error": cause})
            kept += f"; details in {run.error_file}"
            run.sync()
        kind = InputError if isinstance(error, InputError) else PlayfieldError
        return kind(f"{cause} ({kept})")
