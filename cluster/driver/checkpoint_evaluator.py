"""Checkpoints are evaluated beside the training, and the best one is kept."""

from collections.abc import Container
from typing import Any

from playfield.actors import seeds
from playfield.actors.evaluation import Evaluation, Evaluator
from playfield.cluster.driver.workers import Workers
from playfield.cluster.metrics.monitor import Monitor
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.checkpoint import Checkpoint
from playfield.learners.core.config.composed import Config
from playfield.replay.common import clock
from playfield.replay.common.errors import WorkerLostError, describe
from playfield.replay.common.files import write_atomically
from playfield.replay.common.handle import Future


class CheckpointEvaluator:
    """This is the driver's side of the evaluator, which plays one checkpoint at a time."""

    def __init__(self, config: Config, workers: Workers, run: RunFolder, monitor: Monitor) -> None:
        self._config = config
        self._workers = workers
        self._run = run
        self._monitor = monitor
        self._future: Future[Any] | None = None
        self._asked = 0.0
        self.checkpoint: Checkpoint | None = None  # the one being evaluated
        self.result: Evaluation | None = None  # of the last one started
        self.problem: str | None = None  # why that one has no result
        self.may_prune = True  # not while a save does so itself, and copies the run's folder

    def start(self, checkpoint: Checkpoint, film: bool) -> None:
        """Begin to evaluate, and drop any unfinished evaluation. Every checkpoint of a run plays
        the same episodes."""
        if episodes := self._config.eval_episodes:
            self._retries = 1
            self.checkpoint = checkpoint
            self.result = self.problem = None
            seed = seeds.derive(self._config.seed, "evaluation")
            self._request = checkpoint.read("weights"), episodes, seed, film
            self._begin()

    def _begin(self) -> None:
        self._await(self._workers.evaluator.call(Evaluator.start, *self._request))

    def _await(self, future: Future[Evaluation | None]) -> None:
        self._future = future
        self._asked = clock.now()

    def futures(self) -> list[Future[Any]]:
        """Return the call that is in flight, if there is one."""
        return [] if self._future is None else [self._future]

    def take_in(self, done: Container[Future[Any]]) -> None:
        """Record the result if it has arrived, or else have the evaluator play on."""
        if self._future is None or self.checkpoint is None:
            return
        try:
            if self._future not in done:
                if clock.now() - self._asked > self._config.stall_seconds:
                    raise WorkerLostError("the evaluator stalled")
                return
            self.result = self._future.result()
        except Exception as error:  # no reason to lose the training too
            self._workers.replace_evaluator()
            if self._retries:
                self._retries -= 1
                self._begin()
                return
            self.problem = describe(error)
            self._monitor.say(f"{self.problem}; {self.checkpoint.path} is not evaluated")
        else:
            if self.result is None:
                self._await(self._workers.evaluator.call(Evaluator.advance))
                return
            self._record(self.checkpoint, self.result)
        self._future = self.checkpoint = None

    def _record(self, checkpoint: Checkpoint, result: Evaluation) -> None:
        self._monitor.evaluated(checkpoint.manifest.counters, result)
        if result.video_problem:
            self._monitor.say(f"No video: {result.video_problem}")
        try:
            self._run.offer_as_best(checkpoint, result.mean)
            if self.may_prune:
                self._run.prune(self._config.keep_checkpoints)
            if result.video:
                write_atomically(self._run.video_file, result.video)
                self._monitor.filmed(self._run.video_file)
        except OSError as error:
            self._monitor.say(f"Not all of this evaluation could be written: {error}")
