"""Weights are evaluated beside the training: at fixed steps, and at each checkpoint."""

import math
from collections import deque
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from playfield.actors import seeds
from playfield.actors.evaluation import Evaluation, Evaluator
from playfield.actors.interfaces import Weights
from playfield.cluster.driver.workers import Workers
from playfield.cluster.metrics.monitor import Monitor
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.unscored import keep_unscored, read_unscored
from playfield.learners.core.checkpoint import Checkpoint, Counters
from playfield.learners.core.config.composed import Config
from playfield.learners.core.registry import algorithm_of
from playfield.learners.core.worker import LearnerWorker
from playfield.replay.common import clock
from playfield.replay.common.errors import PlayfieldError, WorkerLostError, describe
from playfield.replay.common.files import write_atomically
from playfield.replay.common.handle import Future

INTERVALS = 10  # between the evaluations of a run, by default
MAX_WAITING = 16  # sets of weights in the driver's memory; training pauses for any more
_LAST_WAIT_SECONDS = 1  # for weights, which a learner that has saved has sent long ago


def interval_of(config: Config) -> int:
    """Return the steps between evaluations, or 0 if only checkpoints are evaluated."""
    if not config.eval_episodes:
        return 0
    if config.eval_every_steps is not None:
        return config.eval_every_steps
    steps = config.steps or algorithm_of(config).preset(config.preset).get("steps") or 0
    return math.ceil(steps / INTERVALS)


def interim_episodes_of(config: Config) -> int:
    """Return the episodes of each evaluation by steps."""
    return config.interim_episodes or math.ceil(config.eval_episodes / 5)


@dataclass
class _Job:
    at: Counters
    weights: Weights | Future[Weights]  # the learner's answer, until it has arrived
    episodes: int
    checkpoint: Checkpoint | None = None
    film: bool = False
    retries: int = 1

    def read_weights(self) -> Weights:
        return self.weights if isinstance(self.weights, dict) else self.weights.result()

    def has_weights(self, done: Container[Future[Any]]) -> bool:
        return isinstance(self.weights, dict) or self.weights in done


class Evaluations:
    """This is the driver's side of the evaluator, which plays one set of weights at a time. All of
    them play the same episodes."""

    def __init__(
        self, config: Config, workers: Workers, run: RunFolder, monitor: Monitor, start: Counters
    ) -> None:
        """`start` is where this stretch of the run begins."""
        self._config = config
        self._workers = workers
        self._run = run
        self._monitor = monitor
        self._interval = interval_of(config)
        self._episodes = interim_episodes_of(config)
        position = config.position(start)
        self._points = position // self._interval + 1 if position and self._interval else 0
        self._jobs = deque(
            _Job(at, weights, self._episodes)
            for at, weights in read_unscored(run, config, position)
        )
        self._future: Future[Any] | None = None  # of the evaluator, for the first job
        self._asked = 0.0
        self._last: tuple[Weights, int, Evaluation] | None = None  # with its episodes and result
        self.result: Evaluation | None = None  # of the last checkpoint
        self.problem: str | None = None  # why that one has no result
        self.may_prune = True  # not while a save does so itself, and copies the run's folder
        self.take_in(done=())

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint that has yet to be evaluated, if there is one."""
        return next((job.checkpoint for job in self._jobs if job.checkpoint), None)

    @property
    def next_point(self) -> float:
        """Return the position of the next weights to evaluate. The budget's end is no such point,
        since the final checkpoint is there."""
        point = self._points * self._interval
        return point if self._interval and point < (self._config.steps or math.inf) else math.inf

    @property
    def is_busy(self) -> bool:
        """Tell whether any weights have yet to be scored."""
        return bool(self._jobs)

    @property
    def is_behind(self) -> bool:
        """Tell whether the training should wait. Inline it always does, and so repeats itself."""
        return len(self._jobs) > (0 if self._config.inline else MAX_WAITING)

    def add_points(self, done: Counters, updates_in_flight: int) -> None:
        """Ask for the weights of each point that the run has reached. The learner answers after the
        updates in flight, and before any that the later steps pay for."""
        updates = done.updates + updates_in_flight
        position = updates if self._config.offline else done.env_steps
        weights = None
        while self.next_point <= position:
            weights = weights or self._workers.learners[0].call(LearnerWorker.weights)
            steps = done.env_steps if self._config.offline else int(self.next_point)
            at = Counters(env_steps=steps, updates=updates, seconds=done.seconds)
            self._jobs.append(_Job(at, weights, self._episodes))
            self._points += 1

    def add_checkpoint(self, checkpoint: Checkpoint, film: bool = False) -> None:
        """Evaluate this checkpoint, in place of any other that is not finished."""
        if self._jobs and self._jobs[0].checkpoint:
            self._future = None
        self._jobs = deque(job for job in self._jobs if not job.checkpoint)
        self.result = self.problem = None
        if episodes := self._config.eval_episodes:
            weights = checkpoint.read("weights")
            at = checkpoint.manifest.counters
            self._jobs.append(_Job(at, weights, episodes, checkpoint, film))
        self.take_in(done=())

    def futures(self) -> list[Future[Any]]:
        """Return the call that the next evaluation waits for, if there is one."""
        awaited = self._future or (self._jobs[0].weights if self._jobs else {})
        return [] if isinstance(awaited, dict) else [awaited]

    def take_in(self, done: Container[Future[Any]]) -> None:
        """Record the result if it has arrived, or have the evaluator play on, or begin the next."""
        if self._future is not None:
            self._follow(self._jobs[0], self._future, done)
        while self._jobs and self._future is None and self._jobs[0].has_weights(done):
            self._begin(self._jobs[0])

    def keep_unfinished(self) -> None:
        """Write the points that have not been scored, in case that falls to a later stretch."""
        waiting = []
        with suppress(PlayfieldError):  # the learner may be gone
            for job in self._jobs:
                if not isinstance(job.weights, dict):
                    job.weights = self._workers.result(job.weights, "saving", _LAST_WAIT_SECONDS)
                if job.checkpoint is None:
                    waiting.append((job.at, job.weights))
        with suppress(OSError):  # the save itself says that the disk is full
            keep_unscored(self._run, waiting)

    def _follow(self, job: _Job, future: Future[Any], done: Container[Future[Any]]) -> None:
        try:
            if future not in done:
                if clock.now() - self._asked > self._config.stall_seconds:
                    raise WorkerLostError("the evaluator stalled")
                return
            result = future.result()
        except Exception as error:  # no reason to lose the training too
            self._recover(job, error)
            return
        if result is None:
            self._await(self._workers.evaluator.call(Evaluator.advance))
        else:
            self._record(job, result)

    def _begin(self, job: _Job) -> None:
        try:
            job.weights = weights = job.read_weights()
        except PlayfieldError:  # the learner's next call says what is wrong with it
            self._jobs.popleft()
            return
        if self._last and not job.film:
            last_weights, episodes, result = self._last
            if episodes == job.episodes and _are_equal(weights, last_weights):  # as in a warm-up
                self._record(job, result)
                return
        seed = seeds.derive(self._config.seed, "evaluation")
        evaluator = self._workers.evaluator
        self._await(evaluator.call(Evaluator.start, weights, job.episodes, seed, job.film))

    def _await(self, future: Future[Evaluation | None]) -> None:
        self._future = future
        self._asked = clock.now()

    def _recover(self, job: _Job, error: Exception) -> None:
        self._workers.replace_evaluator()
        self._future = None
        if job.retries:
            job.retries -= 1
            return
        self._jobs.popleft()
        what = f"the point at {self._config.position(job.at):,} {self._config.unit}"
        if job.checkpoint:
            self.problem = describe(error)
            what = str(job.checkpoint.path)
        self._monitor.say(f"{describe(error)}; {what} is not evaluated")

    def _record(self, job: _Job, result: Evaluation) -> None:
        self._jobs.popleft()
        self._future = None
        self._last = job.read_weights(), job.episodes, result
        self._monitor.evaluated(job.at, result)
        if result.video_problem:
            self._monitor.say(f"No video: {result.video_problem}")
        if job.checkpoint is None:
            return
        self.result = result
        try:
            self._run.offer_as_best(job.checkpoint, result.mean)
            if self.may_prune:
                self._run.prune(self._config.keep_checkpoints, self.checkpoint)
            if result.video:
                write_atomically(self._run.video_file, result.video)
                self._monitor.filmed(self._run.video_file)
        except OSError as error:
            self._monitor.say(f"Not all of this evaluation could be written: {error}")


def _are_equal(these: Weights, those: Weights) -> bool:
    return all(np.array_equal(array, those[name]) for name, array in these.items())
