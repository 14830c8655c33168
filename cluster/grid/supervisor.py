"""The supervisor starts a grid's runs as the machines have room for them, and follows them to their
ends."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from playfield.actors.settings import Mark
from playfield.cluster.backends.embedded import ROOT
from playfield.cluster.backends.signals import Interrupted
from playfield.cluster.grid.folder import GridFolder, inside
from playfield.cluster.grid.scheduler import Allocation, Scheduler
from playfield.cluster.grid.table import Row, State, Table
from playfield.cluster.grid.trial import TrialJob, TrialStatus
from playfield.cluster.grid.variants import Variant
from playfield.cluster.program import present_command, program
from playfield.cluster.run.folder import stamped
from playfield.cluster.terminal import Terminal
from playfield.replay.common import plugins, trust
from playfield.replay.common.errors import InputError, PlayfieldError
from playfield.replay.common.stores import is_uri, store_at
from playfield.replay.common.text import score_text, storable, without_secrets

_PATIENCE_SECONDS = 15  # for a cluster to free what the last run held
_ADVICE = "the same command goes on with what is not finished"


@dataclass(frozen=True, eq=False)
class Trial:
    """A trial is one run of the grid."""

    name: str
    variant: Variant
    seed: int


@dataclass(frozen=True)
class RunningTrial:
    """This is a trial's process, with what it has been given."""

    process: "subprocess.Popen[bytes]"
    allocation: Allocation
    status_file: Path

    def status(self) -> TrialStatus:
        """Return what the run has last said about itself."""
        return TrialStatus.read(self.status_file)


class Supervisor:
    """The supervisor runs the unfinished trials, as many at once as the scheduler allows."""

    def __init__(
        self, trials: Sequence[Trial], folder: GridFolder, scheduler: Scheduler, terminal: Terminal
    ) -> None:
        self._folder = folder
        self._scheduler = scheduler
        self._say = terminal.print
        self._rows = {each: Row(each.name, each.variant.experiment.config) for each in trials}
        self._table = Table(list(self._rows.values()), terminal)
        self._running: dict[Trial, RunningTrial] = {}
        self._failures: list[str] = []

    def run(self, signals: list[int]) -> None:
        """Return once all have finished. Raise an error once all have ended, if some failed, and
        raise Interrupted once a signal has come and the runs are saved."""
        folder = self._folder
        for trial, row in self._rows.items():
            row.take_summary(folder.summary(trial.name), State.WAITING)
        waiting = [trial for trial, row in self._rows.items() if row.state is State.WAITING]
        count = len(self._rows)
        self._say(
            f"Grid folder: {folder.place}; {count} run(s), {count - len(waiting)} of them "
            f"finished. Their output goes to {folder.logs}"
        )
        with self._table.shown():
            try:
                self._train(waiting, signals)
            finally:
                # Runs inherit the signals that we ignore, so send one that reached us.
                self._stop(signals[0] if signals else signal.SIGTERM)
        if signals:
            self._say(f"Stopped; {_ADVICE}")
            raise Interrupted(signals[0])
        if self._failures:
            raise PlayfieldError(
                f"{len(self._failures)} of {count} run(s) in {folder.place} failed, and "
                f"{_ADVICE}. The first was {self._failures[0]}"
            )
        command = [*program(), "report", without_secrets(folder.place)]
        self._say(f"To compare them: {shlex.join(command)}")

    def _train(self, waiting: list[Trial], signals: list[int]) -> None:
        idle_since = time.monotonic()
        while (waiting or self._running) and not signals:
            for trial, running in list(self._running.items()):
                has_ended = running.process.poll() is not None
                self._rows[trial].take_status(running.status())
                if has_ended:
                    self._conclude(trial, self._running.pop(trial))
                    idle_since = time.monotonic()
            allocation = self._allocate(waiting[0], idle_since) if waiting else None
            if allocation is None:
                self._table.refresh()
                time.sleep(0.2)
            else:
                self._start(waiting.pop(0), allocation)

    def _stop(self, number: int) -> None:
        processes = [each.process for each in self._running.values()]
        if processes:
            self._say("Saving")
        try:
            for process in processes:
                process.send_signal(number)
            for process in processes:
                process.wait()
        finally:  # a third Ctrl-C ends the wait
            for process in processes:
                process.kill()
        for trial in self._running:
            self._rows[trial].take_summary(self._folder.summary(trial.name), State.STOPPED)

    def _allocate(self, trial: Trial, idle_since: float) -> Allocation | None:
        running = self._running.values()
        taken = [each.allocation for each in running]
        is_one_starting = not all(each.status().has_workers for each in running)
        allocation = self._scheduler.offer(trial.variant.plan, taken, is_one_starting)
        if not (allocation or running) and time.monotonic() - idle_since > _PATIENCE_SECONDS:
            raise InputError(f"the cluster no longer has room for {trial.name}")
        return allocation

    def _start(self, trial: Trial, allocation: Allocation) -> None:
        job = self._job(trial)
        message = cloudpickle.dumps(job)  # a plug-in may be a class of the calling script
        job.status_file.unlink(missing_ok=True)
        command = [sys.executable, str(ROOT / "launch.py"), "grid-trial", trial.name]
        if trust.is_trusting():
            command.append("--trust")
        environment = dict(os.environ)
        if allocation.cores:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(allocation.gpus)
        with (self._folder.logs / f"{trial.name}.log").open("wb") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                process_group=0,  # so that it gets each signal once, from here
            )
        self._running[trial] = RunningTrial(process, allocation, job.status_file)
        if allocation.cores:
            os.sched_setaffinity(process.pid, allocation.cores)
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:  # one that has died is counted as failed
            process.stdin.write(cloudpickle.dumps(sys.path) + message)
        self._rows[trial].state = State.STARTING
        self._table.log(f"{trial.name}: {'resumed' if job.resumes else 'started'}")

    def _job(self, trial: Trial) -> TrialJob:
        place = inside(self._folder.place, trial.name)
        config = trial.variant.experiment.config
        settings = dict(trial.variant.settings)
        if settings.get("record"):
            settings["record"] = inside(settings["record"], trial.name)
        files = store_at(place).sizes()
        resumes = "config.yaml" in files
        if resumes:
            stored = storable(settings)  # the run has not kept the secrets of its URIs
            settings = {
                name: value
                for name, value in settings.items()
                if name in ("wandb", *config.marked(Mark.PLACEMENT)) or value != stored[name]
            }
        else:
            if files and not is_uri(place):  # it holds something, but no run
                Path(place).rename(stamped(f"{place}-abandoned"))
            settings |= {"env": config.env, "seed": trial.seed}
        snapshot = plugins.find_snapshot(config.code)
        status_file = self._folder.logs.absolute() / f"{trial.name}.json"
        return TrialJob(snapshot, place, settings, resumes, status_file, present_command())

    def _conclude(self, trial: Trial, ended: RunningTrial) -> None:
        summary = self._folder.summary(trial.name)
        row = self._rows[trial]
        row.take_summary(summary, State.FAILED)
        code = ended.process.returncode
        if code or row.state is State.FAILED:
            row.state = State.FAILED
            reason = ended.status().error or f"it ended early, with exit code {code}"
            self._failures.append(f"{trial.name}: {reason}")
            self._say(f"{trial.name}: failed: {reason}")
            return
        score = "no score" if summary["score"] is None else f"score {score_text(summary['score'])}"
        self._table.log(f"{trial.name}: finished, {score} after {summary['seconds']:,.0f} s")
        if not summary["updates"]:
            self._say(f"{trial.name}: it ended in its warm-up, so it learned nothing")
