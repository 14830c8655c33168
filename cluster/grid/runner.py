"""A grid starts its runs as the machines have room for them, and follows them to their ends."""

import os
import pickle
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playfield.actors.envs.in_force import ignored_settings, refuse_ignored
from playfield.actors.settings import Mark
from playfield.cluster.backends.backend import Resources
from playfield.cluster.backends.connection import cluster_address, open_backend
from playfield.cluster.backends.embedded import ROOT
from playfield.cluster.backends.inline import InlineBackend
from playfield.cluster.backends.signals import deferred_signals
from playfield.cluster.driver.placement import Plan
from playfield.cluster.grid.folder import GridFolder, inside
from playfield.cluster.grid.scheduler import (
    Allocation,
    ClusterScheduler,
    MachineScheduler,
    Planner,
    Scheduler,
)
from playfield.cluster.grid.trial import TrialJob, TrialStatus
from playfield.cluster.program import program
from playfield.cluster.run.experiment import Experiment, asked_for, examine
from playfield.cluster.run.folder import name_for, stamped
from playfield.cluster.run.resolve import default_preset, resolve_config, source_of
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.build import build_config
from playfield.learners.core.config.composed import Config
from playfield.replay.common import plugins, trust
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import is_uri, store_at
from playfield.replay.common.text import score_text, storable

MAX_RUNS = 1_000
_PATIENCE_SECONDS = 15  # for a cluster to free what the last run held


@dataclass(frozen=True, eq=False)
class Trial:
    """A trial is one run of the grid."""

    name: str
    env: str
    seed: int
    planner: Planner
    unused: Sequence[str] = ()  # settings that are meant for the grid's other envs


@dataclass(frozen=True)
class RunningTrial:
    """This is a trial's process, with what it has been given."""

    process: "subprocess.Popen[bytes]"
    allocation: Allocation
    status_file: Path

    def status(self) -> TrialStatus:
        """Return what the run has last said about itself."""
        return TrialStatus.read(self.status_file)


def run_grid(
    settings: Mapping[str, Any], envs: Sequence[str], seeds: Sequence[str], out: str | None
) -> int:
    """Train every env with every seed, and return the exit code. Either list may be empty, which
    leaves that setting as it is."""
    count = max(len(envs), 1) * max(len(seeds), 1)
    if count > MAX_RUNS:
        raise InputError(f"{count:,} runs are more than the {MAX_RUNS:,} that a grid may have")
    terminal = Terminal()
    settings = {**settings, "code": resolve_config(settings).code}
    config = build_config(settings)
    numbers = [build_config({**settings, "seed": seed}).seed for seed in seeds] or [config.seed]
    folder = GridFolder(config, out)
    preset = folder.settings().get("preset")
    trials = _trials(settings, preset or "quick", envs, numbers)  # names a mistake before any wait
    with ExitStack() as stack:
        scheduler: Scheduler
        if cluster_address(config):
            backend = stack.enter_context(open_backend(config, terminal))
            scheduler = ClusterScheduler(backend)
            if not preset and default_preset(config, backend) != "quick":
                preset = default_preset(config, backend)
                trials = _trials(settings, preset, envs, numbers)
        else:
            scheduler = MachineScheduler(InlineBackend().nodes()[0], config.inline)
        for trial in trials:
            trial.planner(scheduler.nodes)
        # Left to itself, a run that came while the GPUs were taken would choose another preset.
        settings["preset"] = resolve_config(settings, preset or "quick").preset
        config = build_config(settings)
        stack.enter_context(folder.claim(config))
        grid = Grid(config, settings.keys(), folder, scheduler, terminal)
        return grid.run(trials, stack.enter_context(deferred_signals()))


def _trials(
    settings: Mapping[str, Any], preset: str, envs: Sequence[str], seeds: Sequence[int]
) -> list[Trial]:
    """List the runs seed by seed, so that a grid that is stopped early has tried every env."""
    choices = [{**settings, "env": env} for env in envs] or [dict(settings)]
    configs = [resolve_config(choice, preset) for choice in choices]
    experiments = {config.env: examine(config) for config in configs}
    names = {env: name_for(env) for env in experiments}
    if len(set(names.values())) < len(names):
        raise InputError(f"two of {', '.join(names)} would have the same folder")
    # A setting may be meant for some of the envs, but not for none.
    asked = asked_for(configs[0], settings)
    unused = {env: ignored_settings(asked, each.spec) for env, each in experiments.items()}
    for_none = {name: asked[name] for name in asked if all(name in own for own in unused.values())}
    refuse_ignored(for_none, experiments[configs[0].env].spec)
    return [
        Trial(f"{names[env]}-seed{seed}", env, seed, _planner(experiment, settings), unused[env])
        for seed in dict.fromkeys(seeds)
        for env, experiment in experiments.items()
    ]


def _planner(experiment: Experiment, settings: Mapping[str, Any]) -> Planner:
    """Return the function that plans a run's largest stage."""
    stages = [experiment]
    config = experiment.config
    source = source_of(config, settings, Path("dataset")) if config.lacks_dataset else None
    if source:
        stages.append(Experiment(build_config(source), experiment.spec, experiment.frame_bytes))

    def plan(nodes: Sequence[Resources]) -> Plan:
        plans = (stage.plan(nodes) for stage in stages)
        return max(plans, key=lambda each: (len(each.homes), each.learner_threads + each.actors))

    return plan


class Grid:
    """The grid runs its unfinished trials, as many at once as the scheduler allows."""

    def __init__(
        self,
        config: Config,
        given: Collection[str],
        folder: GridFolder,
        scheduler: Scheduler,
        terminal: Terminal,
    ) -> None:
        self._config = config
        self._given = config.model_dump(include=set(given))
        self._folder = folder
        self._scheduler = scheduler
        self._say = terminal.print

    def run(self, trials: Sequence[Trial], signals: list[int]) -> int:
        """Return the exit code, once all have ended or a signal has come."""
        folder = self._folder
        waiting = [each for each in trials if folder.summary(each.name).get("status") != "finished"]
        self._say(
            f"Grid folder: {folder.place}; {len(trials)} run(s), {len(trials) - len(waiting)} of "
            f"them finished. Their output goes to {folder.logs}"
        )
        running: dict[Trial, RunningTrial] = {}
        failed = 0
        idle_since = time.monotonic()
        try:
            while (waiting or running) and not signals:
                for trial in [t for t, own in running.items() if own.process.poll() is not None]:
                    if not self._conclude(trial, running.pop(trial)):
                        failed += 1
                    idle_since = time.monotonic()
                others = list(running.values())
                allocation = self._allocate(waiting[0], others, idle_since) if waiting else None
                if allocation is None:
                    time.sleep(0.2)
                else:
                    trial = waiting.pop(0)
                    running[trial] = self._start(trial, allocation)
        finally:
            # Runs inherit the signals that we ignore, so send one that reached us.
            number = signals[0] if signals else signal.SIGTERM
            self._stop([each.process for each in running.values()], number)
        if signals or failed:
            state = "Stopped" if signals else f"{failed} run(s) failed"
            self._say(f"{state}; the same command goes on with what is not finished")
            return 128 + signals[0] if signals else 1
        self._say(f"To compare them: {shlex.join([*program(), 'report', folder.place])}")
        return 0

    def _stop(self, processes: Sequence["subprocess.Popen[bytes]"], number: int) -> None:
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

    def _allocate(
        self, trial: Trial, running: Sequence[RunningTrial], idle_since: float
    ) -> Allocation | None:
        taken = [each.allocation for each in running]
        is_one_starting = not all(each.status().has_workers for each in running)
        allocation = self._scheduler.offer(trial.planner, taken, is_one_starting)
        if not (allocation or running) and time.monotonic() - idle_since > _PATIENCE_SECONDS:
            raise InputError(f"the cluster no longer has room for {trial.name}")
        return allocation

    def _start(self, trial: Trial, allocation: Allocation) -> RunningTrial:
        job = self._job(trial)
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
        if allocation.cores:
            os.sched_setaffinity(process.pid, allocation.cores)
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:  # one that has died is counted as failed
            pickle.dump(job, process.stdin)
        self._say(f"{trial.name}: {'resumed' if job.resumes else 'started'}")
        return RunningTrial(process, allocation, job.status_file)

    def _job(self, trial: Trial) -> TrialJob:
        place = inside(self._folder.place, trial.name)
        settings = {name: value for name, value in self._given.items() if name not in trial.unused}
        if settings.get("record"):
            settings["record"] = inside(settings["record"], trial.name)
        files = store_at(place).sizes()
        resumes = "config.yaml" in files
        if resumes:
            stored = storable(settings)  # the run has not kept the secrets of its URIs
            settings = {
                name: value
                for name, value in settings.items()
                if name in self._config.marked(Mark.PLACEMENT) or value != stored[name]
            }
        else:
            if files and not is_uri(place):  # it holds something, but no run
                Path(place).rename(stamped(f"{place}-abandoned"))
            settings |= {"env": trial.env, "seed": trial.seed}
        snapshot = plugins.find_snapshot(self._config.code)
        status_file = self._folder.logs.absolute() / f"{trial.name}.json"
        return TrialJob(snapshot, place, settings, resumes, status_file)

    def _conclude(self, trial: Trial, ended: RunningTrial) -> bool:
        """Say how a trial ended, and return whether it finished."""
        summary = self._folder.summary(trial.name)
        code = ended.process.returncode
        if code or summary.get("status") != "finished":
            reason = ended.status().error or f"it ended early, with exit code {code}"
            self._say(f"{trial.name}: failed: {reason}")
            return False
        score = "no score" if summary["score"] is None else f"score {score_text(summary['score'])}"
        self._say(f"{trial.name}: finished, {score} after {summary['seconds']:,.0f} s")
        return True
