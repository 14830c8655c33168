"""The training pauses only for a snapshot. A thread of the driver then writes the checkpoint."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial

from playfield.cluster.driver.evaluations import Evaluations
from playfield.cluster.driver.every import Every
from playfield.cluster.driver.workers import ShardLostError, Workers
from playfield.cluster.metrics.monitor import Monitor
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.checkpoint import Arrays, Checkpoint, Counters
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import DiskError, PlayfieldError

SAVE_AGAIN_SECONDS = 30  # after a save that the disk refused
_CANCEL_SECONDS = 3  # for the file in hand; a stuck disk must not keep the program from ending

Files = Iterable[tuple[str, Arrays]]
_Written = tuple[Checkpoint, str | None]  # with why it could not be copied to the run's URI


class Saver:
    """The saver knows when a save is due, and writes one checkpoint at a time."""

    def __init__(
        self,
        config: Config,
        counters: Counters,
        run: RunFolder,
        workers: Workers,
        evaluations: Evaluations,
        monitor: Monitor,
    ) -> None:
        self._config = config
        self._counters = counters
        self._run = run
        self._workers = workers
        self._evaluations = evaluations
        self._monitor = monitor
        self._time_to_save = Every(60 * config.save_every_minutes, counters.seconds)
        self._again_at = math.inf
        self._saved_at = counters.env_steps, counters.updates
        self._writing: _Writing | None = None

    @property
    def has_saved_all(self) -> bool:
        """Tell whether nothing has been played or learned since the last checkpoint."""
        return self._saved_at == (self._counters.env_steps, self._counters.updates)

    def is_due(self) -> bool:
        """Take in a save that has ended, and tell whether to begin another. That has to wait for
        the last one, which pauses the run only if saves take longer than their interval."""
        seconds = self._counters.seconds
        is_due = self._time_to_save(seconds) or seconds > self._again_at
        if self._writing and (is_due or self._writing.outcome.done()):
            checkpoint = self.finish()
            if checkpoint and self._evaluations.checkpoint is None:
                self._evaluations.add_checkpoint(checkpoint)
        return is_due

    def begin(self, files: Files) -> None:
        """Start to write a snapshot that has just been taken."""
        self._again_at = math.inf
        self._evaluations.may_prune = False
        counters = self._counters.model_copy(deep=True)
        # Inline, an env may change the working directory at any moment.
        write = partial(self._write, self._run.absolute(), counters, self._evaluations.checkpoint)
        self._writing = _Writing(write, files)

    def finish(self) -> Checkpoint | None:
        """Wait for the save that has begun, if any. If it fails, plan another."""
        if self._writing is None:
            return None
        outcome = self._writing.outcome
        outcome.exception()  # which waits, and leaves the save to `cancel` if the user insists
        self._writing = None
        self._evaluations.may_prune = True
        self._workers.end_save()
        try:
            return self._note(*outcome.result())
        except DiskError as error:
            self._again_at = self._counters.seconds + SAVE_AGAIN_SECONDS
            self._monitor.say(f"{error}; the run goes on, and will try again")
        except ShardLostError:  # which a ping or the next snapshot will show too
            self._again_at = -math.inf
        return None

    def save(self, files: Files) -> Checkpoint:
        """Write a snapshot in this thread, as the run ends."""
        spare = self._evaluations.checkpoint
        return self._note(*self._write(self._run, self._counters, spare, files))

    def leave(self, error: BaseException) -> None:
        """A save from before an error is still worth finishing, unless the user insists."""
        is_users = isinstance(error, KeyboardInterrupt) and error.args  # an env's names no signal
        try:
            if not is_users:
                with suppress(Exception):
                    self.finish()
        finally:
            if self._writing:
                self._writing.cancel()

    def _write(
        self, run: RunFolder, counters: Counters, spare: Checkpoint | None, files: Files
    ) -> _Written:
        """Do all that is slow in a save. This uses nothing that the driver's loop changes."""
        checkpoint = run.save(self._config, counters, files)
        run.prune(self._config.keep_checkpoints, spare)
        try:
            run.sync()
        except (OSError, PlayfieldError) as error:  # the run's own folder is whole
            return checkpoint, str(error)
        return checkpoint, None

    def _note(self, checkpoint: Checkpoint, copy_problem: str | None) -> Checkpoint:
        counters = checkpoint.manifest.counters
        self._saved_at = counters.env_steps, counters.updates
        if copy_problem:
            self._monitor.say(f"{copy_problem}; the copy will be tried again")
        return checkpoint


class _Writing:
    """This thread writes one checkpoint. The program would wait for an executor's as it ends."""

    def __init__(self, write: Callable[[Files], _Written], files: Files) -> None:
        self.outcome = Future[_Written]()
        self._is_cancelled = False
        self._thread = threading.Thread(
            target=self._run, args=(write, files), name="playfield-save", daemon=True
        )
        self._thread.start()

    def cancel(self) -> None:
        """Write no further file, which leaves nothing of an unfinished checkpoint."""
        self._is_cancelled = True
        self._thread.join(_CANCEL_SECONDS)

    def _run(self, write: Callable[[Files], _Written], files: Files) -> None:
        try:
            self.outcome.set_result(write(self._until_cancelled(files)))
        except BaseException as error:  # the driver raises it
            self.outcome.set_exception(error)

    def _until_cancelled(self, files: Files) -> Iterator[tuple[str, Arrays]]:
        for file in files:
            if self._is_cancelled:
                raise CancelledError
            yield file
