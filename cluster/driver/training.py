"""A stretch of training goes from starting the workers to writing the summary."""

import shlex
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from playfield.actors.evaluation import Evaluation
from playfield.actors.interfaces import Weights
from playfield.actors.recording import header_of, recording
from playfield.cluster.backends.backend import Backend
from playfield.cluster.backends.connection import open_backend
from playfield.cluster.backends.sharing import dataset_ref, share
from playfield.cluster.backends.signals import Interrupted, deferred_signals
from playfield.cluster.caller import Caller
from playfield.cluster.driver.evaluations import Evaluations
from playfield.cluster.driver.loop import Driver
from playfield.cluster.driver.phases import PhaseSchedule
from playfield.cluster.driver.rescue import patiently, save_what_can_be_saved
from playfield.cluster.driver.shutdown import watch_envs
from playfield.cluster.driver.speeds import ActorDemand
from playfield.cluster.driver.workers import MAX_LOSSES_IN_A_ROW, SharedData, TimedOutError, Workers
from playfield.cluster.metrics.banner import banner, remarks_on_schedules
from playfield.cluster.metrics.curve import plot_curve
from playfield.cluster.metrics.monitor import Monitor
from playfield.cluster.metrics.profile import bottleneck, describe_time, time_shares
from playfield.cluster.metrics.weights_and_biases import wandb_logger
from playfield.cluster.program import program
from playfield.cluster.run.experiment import Experiment, examine
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import claim
from playfield.cluster.run.provenance import record_stretch
from playfield.cluster.run.resolve import default_preset, parent_of, resolve_config
from playfield.cluster.run.rewind import rewind
from playfield.learners.core.checkpoint import Checkpoint, Counters
from playfield.replay.common import clock
from playfield.replay.common.errors import (
    InputError,
    LearnerError,
    PlayfieldError,
    WorkerLostError,
    describe,
)
from playfield.replay.common.stores import store_at
from playfield.replay.common.text import without_secrets
from playfield.replay.datasets.dataset import HEADER

# Going back to a checkpoint does not undo these.
_KEPT_GOING_BACK = {"actor_restarts", "shard_restarts", "learner_restarts", "lost_seconds"}
_KEPT_GOING_BACK |= {"incarnation", "schedule_start", "budget_start"}
_NOT_IN_SUMMARY = {"recent_scores", "incarnation", "weights_version", "refill_steps", "phase"}
_NOT_IN_SUMMARY |= {"phase_start", "schedule_start", "budget_start"}


def start_new(
    settings: Mapping[str, Any], run: RunFolder, caller: Caller, locked: bool = False
) -> None:
    """Train from the first step. `locked` says that the caller has the folder, and its lock."""
    experiment = examine(resolve_config(settings), settings)
    with open_backend(
        experiment.config, caller.terminal, lambda own: experiment.plan([own])
    ) as backend:
        preset = default_preset(experiment.config, backend)
        if preset != "quick" and "preset" not in settings:
            experiment = examine(resolve_config(settings, preset), settings)
        Training(experiment, backend, run, caller).run(locked)


def how_to_resume(run: RunFolder) -> str:
    """Return the line that tells the user how to go on with a run."""
    return f"To go on: {shlex.join([*program(), 'resume', without_secrets(run.top.place)])}"


class Training:
    """This is one stretch of a run, which is either new or resumed."""

    def __init__(
        self, experiment: Experiment, backend: Backend, run: RunFolder, caller: Caller
    ) -> None:
        self._plan = experiment.plan(backend.nodes(), backend.is_cluster)
        # A resumed run must know how its replay was split.
        shards = self._plan.shards if experiment.saves_replay else None
        self._config = experiment.config.model_copy(update={"shards": shards})
        self._experiment = replace(experiment, config=self._config)
        self._spec = experiment.spec
        self._backend = backend
        self._run = run
        self._caller = caller
        self._terminal = caller.terminal
        self._signals: list[int] = []
        self._has_workers = False
        self._facts: dict[str, Any] = {}  # for the summary
        self._rescued: str | None = None  # where the run was saved after an error

    def run(
        self,
        locked: bool = False,
        checkpoint: Checkpoint | None = None,
        counters: Counters | None = None,
    ) -> None:
        """Train, save and conclude. After a signal, raise Interrupted once that is done.

        `locked` says that the caller has the folder, and its lock. A resumed run comes with its
        `counters`, and with a checkpoint if it has one.
        """
        config, run = self._config, self._run
        self._counters = counters or Counters()
        with ExitStack() as stack:
            self._data = self._share_data()
            stack.callback(self._close_workers)
            weights = self._start_workers(checkpoint)
            self._workers.wait_for_actors()
            if not locked:  # made this late, a start that fails leaves no folder behind
                run.check_unused()
            self._signals = stack.enter_context(deferred_signals())
            stack.enter_context(watch_envs(self._backend, config.stall_seconds, self._signals))
            if place := self._data.record_place:
                source = f"{config.algo} training, seed {config.seed}"
                header = header_of(config, self._spec, source)
                header.recorded_by = run.full_place
                stack.enter_context(recording(place, header, resuming=locked))
            if not locked:
                stack.enter_context(run.lock())
            is_new = not run.config_file.exists()
            self._start = checkpoint = rewind(run, checkpoint)
            run.write_config(config)
            claim(run, config, is_new, checkpoint.path.name if checkpoint else None)
            step = config.position(self._counters)
            stretch = record_stretch(run, config, step, self._experiment.initial)
            with suppress(OSError, PlayfieldError):  # it is tried again at each save
                run.sync()
            device = self._facts["learner"]
            self._terminal.print(
                *banner(self._experiment, self._plan, run, self._data, device, checkpoint),
                *remarks_on_schedules(self._counters),
            )
            self._caller.on_claim(True)
            try:
                logging = wandb_logger(config, run, stretch, self._terminal.print)
                self._wandb = stack.enter_context(logging)
                final, evaluation = self._train_through_losses(weights)
                self._caller.on_claim(False)
                self._conclude(self._status(), final, evaluation)
            except Exception as error:
                raise self._failure(error) from error
        if self._signals:
            raise Interrupted(self._signals[0])
        if self._caller.error:
            raise self._caller.error

    def _in_a_hurry(self) -> bool:
        """Tell whether the run is to end as soon as it is saved, with no evaluation."""
        return bool(self._signals or self._caller.error)

    def _status(self) -> str:
        if self._in_a_hurry():
            return "interrupted"
        is_early = self._config.progress(self._counters) < 1
        return "stopped" if self._caller.wants_to_stop and is_early else "finished"

    def _share_data(self) -> SharedData:
        dataset = None
        if source := self._config.dataset_place:
            dataset = dataset_ref(source, share(self._backend, "dataset", source))
        place = self._config.record
        if self._experiment.has_recording_phase:
            place = place or str(self._run.path / "dataset")
        if not place:
            return SharedData(dataset=dataset)
        parts = len(store_at(place).sizes().keys() - {HEADER})
        return SharedData(place, share(self._backend, "record", place), dataset, parts)

    def _start_workers(self, checkpoint: Checkpoint | None, again: bool = False) -> Weights | None:
        """Start the workers, and return the weights that actors are to start with, if any."""
        plan, counters = self._plan, self._counters
        self._workers = Workers(self._backend, self._experiment, plan, counters, self._data, again)
        self._has_workers = True
        learner = self._workers.wait_until_ready()
        self._facts = {"actors": plan.actors, "shards": plan.shards, "learner": learner}
        if checkpoint:
            weights = self._workers.restore(checkpoint)
            is_trained = counters.updates or self._config.parent or self._config.init_from
            return weights if is_trained else None
        if self._experiment.initial:
            return self._workers.weights()
        parent = parent_of(self._config)
        return self._workers.restore_learner(parent) if parent else None

    def _close_workers(self) -> None:
        if self._has_workers:
            self._has_workers = False
            self._workers.close()

    def _train_through_losses(
        self, weights: Weights | None
    ) -> tuple[Checkpoint, Evaluation | None]:
        """A lost learner takes the whole run back to its last checkpoint, as `resume` would: the
        replay, the counters and the schedules then still belong to the weights."""
        failures = 0  # since the last save
        last = self._start
        lost_at = None
        while True:
            try:
                if lost_at is not None:
                    try:
                        weights = self._start_workers(last, again=True)
                    finally:
                        self._counters.lost_seconds += clock.now() - lost_at
                return self._train(last, weights)
            except WorkerLostError as error:
                lost_at = clock.now()
                saved = self._run.latest()
                if saved is not None and (last is None or saved.path != last.path):
                    failures = 0
                failures += 1
                if failures >= MAX_LOSSES_IN_A_ROW:
                    raise PlayfieldError(f"{error} ({failures} times in a row)") from error
                if self._in_a_hurry():
                    raise
                self._terminal.print(
                    f"{error}; going back to {saved.path if saved else 'the start'}"
                )
                self._close_workers()
                self._go_back_to(saved)
                last = saved

    def _go_back_to(self, checkpoint: Checkpoint | None) -> None:
        now = self._counters
        then = checkpoint.manifest.counters if checkpoint else Counters()
        self._counters = then.model_copy(update=now.model_dump(include=_KEPT_GOING_BACK))
        self._counters.learner_restarts += 1
        self._counters.lost_seconds += now.seconds - then.seconds
        rewind(self._run, checkpoint)

    def _train(
        self, start: Checkpoint | None, weights: Weights | None
    ) -> tuple[Checkpoint, Evaluation | None]:
        config, plan, counters, run = self._config, self._plan, self._counters, self._run
        phases = self._experiment.phases()
        schedule = PhaseSchedule(
            config, phases, plan.actors, counters, plan.most_updates_per_call, plan.on_gpu.width
        )
        if start and not start.has_replay:
            schedule.limiter.shard_replaced(counters, None)
        warmup = schedule.limiter.warmup
        if config.steps and config.steps <= warmup:
            self._terminal.print(f"Nothing is learned in the first {warmup:,} steps, the warm-up")
        monitor = Monitor(
            config,
            counters,
            run,
            self._terminal,
            [self._backend.logger(run.path.resolve().name), self._wandb, self._caller],
        )
        evaluations = Evaluations(config, self._workers, run, monitor, counters)
        demand = ActorDemand(plan.actors, plan.max_actors) if plan.follows_speeds else None
        driver = Driver(
            config,
            self._backend,
            self._workers,
            schedule,
            counters,
            run,
            evaluations,
            monitor,
            demand,
            plan.publish_seconds,
        )
        if weights is not None and plan.actors:
            driver.publish(weights)
        with monitor.running():
            try:
                final = self._drive(driver)
                self._facts["actors"] = max(plan.actors, driver.actors)
                self._evaluate(final, evaluations, monitor)
            finally:
                evaluations.keep_unfinished()
        self._facts |= monitor.held_out
        if evaluations.problem:
            self._facts["evaluation_error"] = without_secrets(evaluations.problem)
        return final, evaluations.result

    def _drive(self, driver: Driver) -> Checkpoint:
        try:
            return driver.train(self._in_a_hurry, lambda: self._caller.wants_to_stop)
        except (LearnerError, WorkerLostError, TimedOutError):
            raise  # the learner is broken, gone or silent
        except (Exception, KeyboardInterrupt) as error:
            # One that names no signal is an env's own, and not the user's insisting.
            if isinstance(error, Exception) or not error.args:
                driver.wind_down(self._rescue)
            raise

    def _evaluate(self, final: Checkpoint, evaluations: Evaluations, monitor: Monitor) -> None:
        """Score the points that are still waiting, and then the final checkpoint."""
        evaluations.result = evaluations.problem = None
        if not self._in_a_hurry():
            monitor.show("evaluating")
            evaluations.add_checkpoint(final, film=self._config.video)
            self._label_episodes()
        while evaluations.is_busy and not self._in_a_hurry():
            evaluations.take_in(self._backend.wait(evaluations.futures(), timeout=0.5))

    def _rescue(self) -> None:
        self._rescued = save_what_can_be_saved(
            self._run, self._config, self._counters, self._workers
        )

    def _label_episodes(self) -> None:
        rows: list[dict[str, Any]] = []
        while not self._in_a_hurry() and (more := self._workers.label_more()):
            rows += more
        if rows and not self._in_a_hurry():
            patiently(lambda: self._run.write_episodes(rows))
            self._terminal.print(*self._config.remarks_on_labels(rows))

    def _conclude(self, status: str, final: Checkpoint, evaluation: Evaluation | None) -> None:
        counters, say = self._counters, self._terminal.print
        shares = time_shares(self._run.metrics())
        slowest = bottleneck(shares)
        self._facts |= {"time": shares, "bottleneck": " ".join(slowest) if slowest else None}
        patiently(lambda: self._run.write_summary(self._summary(status, evaluation)))
        try:
            plot_curve(self._run, self._config)
        except (ImportError, OSError) as error:
            say(f"No learning curve: {error}")
        self._run.sync()
        if self._config.parent and not counters.episodes:
            say("No episode ended, so the agent has learned nothing from its own play")
        phases = self._experiment.phases()
        if counters.phase < len(phases) - 1:
            say(f"The run ended before its first {phases[-1].name} phase")
        if lost := counters.lost_episodes:
            say(f"{lost:,} episode(s) were dropped because their env failed")
        for line in describe_time(shares):
            say(line)
        played = "" if self._config.offline else f"{counters.env_steps:,} steps and "
        say(
            f"{status.title()} at {played}{counters.updates:,} updates, "
            f"after {counters.seconds:,.0f} s of training. Saved {final.path}"
        )
        if status == "interrupted":
            say(how_to_resume(self._run))

    def _summary(self, status: str, evaluation: Evaluation | None) -> dict[str, Any]:
        scores = self._counters.recent_scores
        training_score = fmean(scores) if scores else None
        return {
            "status": status,
            **self._counters.model_dump(exclude=_NOT_IN_SUMMARY),
            "score": evaluation.mean if evaluation else None,
            "training_score": training_score,
            "evaluation": evaluation.as_json() if evaluation else None,
            "protocol": self._spec.protocol,
            **self._facts,
        }

    def _failure(self, error: Exception) -> PlayfieldError:
        """Return one line for the user. The traceback goes to the run folder."""
        cause = without_secrets(describe(error))
        run = self._run
        kept = self._rescued or (
            "the last checkpoint is kept" if run.checkpoint_names() else "no checkpoint was saved"
        )
        with suppress(OSError, PlayfieldError):  # a full disk must not hide the cause
            run.error_file.write_text(without_secrets("".join(traceback.format_exception(error))))
            run.write_summary(self._summary("failed", None) | {"error": cause})
            kept += f"; details in {run.error_file}"
        with suppress(OSError, PlayfieldError):
            run.sync()
        kind = InputError if isinstance(error, InputError) else PlayfieldError
        return kind(f"{cause} ({kept})")
