"""Every env with every seed. Each run is an ordinary command, in a process of its own."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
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
from playfield.cluster.cli.terminal import Terminal, program
from playfield.cluster.driver.placement import Plan
from playfield.cluster.driver.training import CONCLUSION
from playfield.cluster.grid.folder import GridFolder, inside
from playfield.cluster.grid.scheduler import (
    Allocation,
    ClusterScheduler,
    MachineScheduler,
    Planner,
    Scheduler,
)
from playfield.cluster.metrics.banner import INTRODUCTION
from playfield.cluster.run.experiment import Experiment, asked_for, examine
from playfield.cluster.run.folder import name_for, stamped
from playfield.cluster.run.resolve import default_preset, resolve_config, source_of
from playfield.learners.core.config.build import build_config
from playfield.learners.core.config.composed import Config
from playfield.replay.common import trust
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import is_uri, store_at
from playfield.replay.common.text import score_text, storable

MAX_RUNS = 1_000
_PATIENCE_SECONDS = 15  # for a cluster to free what the last run held


@dataclass(frozen=True, eq=False)
class Trial:
    name: str
    env: str
    seed: int
    planner: Planner
    unused: Sequence[str] = ()  # settings that are meant for the grid's other envs


@dataclass(frozen=True)
class Job:
    process: "subprocess.Popen[bytes]"
    allocation: Allocation
    log: Path

    def starting(self) -> bool:
        """A run that first trains another for its dataset starts twice."""
        return INTRODUCTION not in self.output().rpartition(CONCLUSION)[2]

    def output(self) -> str:
        return self.log.read_text(errors="replace")


def run_grid(
    settings: Mapping[str, Any], envs: Sequence[str], seeds: Sequence[str], out: str | None
) -> int:
    """Either list may be empty, which leaves that setting as it is."""
    if (count := max(len(envs), 1) * max(len(seeds), 1)) > MAX_RUNS:
        raise InputError(f"{count:,} runs are more than the {MAX_RUNS:,} that a grid may have")
    config, terminal = build_config(settings), Terminal()
    numbers = [build_config({**settings, "seed": seed}).seed for seed in seeds] or [config.seed]
    folder = GridFolder(config, out)
    preset = folder.settings().get("preset")
    trials = _trials(settings, preset or "quick", envs, numbers)  # names a mistake before any wait
    with ExitStack() as stack:
        scheduler: Scheduler
        if cluster_address(config):
            backend = stack.enter_context(open_backend(config, terminal, bool))
            scheduler, preset = ClusterScheduler(backend), preset or default_preset(config, backend)
            trials = _trials(settings, preset, envs, numbers)
        else:
            scheduler = MachineScheduler(InlineBackend().nodes()[0], config.inline)
        for trial in trials:
            trial.planner(scheduler.nodes)
        # Left to itself, a run that came while the GPUs were taken would choose another preset.
        settings = {**settings, "preset": resolve_config(settings, preset or "quick").preset}
        config = build_config(settings)
        stack.enter_context(folder.claim(config))
        grid = Grid(config.model_dump(include=set(settings)), folder, scheduler, terminal)
        return grid.run(trials, stack.enter_context(deferred_signals()))


def _trials(
    settings: Mapping[str, Any], preset: str, envs: Sequence[str], seeds: Sequence[int]
) -> list[Trial]:
    """Seed by seed, so that a grid that is stopped early has tried every env."""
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
    """Return what a run's largest stage would take."""
    stages = [experiment]
    config = experiment.config
    source = source_of(config, settings, Path("dataset")) if config.lacks_dataset else None
    if source:
        stages.append(Experiment(build_config(source), experiment.spec, experiment.frame_bytes))

    def plan(nodes: Sequence[Resources]) -> Plan:
        plans = (stage.plan(nodes) for stage in stages)
        return max(plans, key=lambda each: (len(each.homes), each.learner_threads + each.actors))

    return plan


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={'none' if value is None else value}"


class Grid:
    def __init__(
        self, given: Mapping[str, Any], folder: GridFolder, scheduler: Scheduler, terminal: Terminal
    ) -> None:
        self._given, self._folder, self._scheduler, self._say = (
            given,
            folder,
            scheduler,
            terminal.print,
        )

    def run(self, trials: Sequence[Trial], signals: list[int]) -> int:
        folder = self._folder
        waiting = [
            trial for trial in trials if folder.summary(trial.name).get("status") != "finished"
        ]
        self._say(
            f"Grid folder: {folder.place}; {len(trials)} run(s), {len(trials) - len(waiting)} of "
            f"them finished. Their output goes to {folder.logs}"
        )
        jobs: dict[Trial, Job] = {}
        failed, idle_since = 0, time.monotonic()
        try:
            while (waiting or jobs) and not signals:
                for trial in [
                    trial for trial, job in jobs.items() if job.process.poll() is not None
                ]:
                    failed += not self._conclude(trial, jobs.pop(trial))
                    idle_since = time.monotonic()
                if waiting and (
                    allocation := self._allocate(waiting[0], [*jobs.values()], idle_since)
                ):
                    trial = waiting.pop(0)
                    jobs[trial] = self._start(trial, allocation)
                else:
                    time.sleep(0.2)
        finally:
            # Runs inherit the signals that we ignore, so send one that reached us.
            number = signals[0] if signals else signal.SIGTERM
            self._stop([job.process for job in jobs.values()], number)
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

    def _allocate(self, trial: Trial, jobs: Sequence[Job], idle_since: float) -> Allocation | None:
        taken, starting = [job.allocation for job in jobs], any(job.starting() for job in jobs)
        allocation = self._scheduler.offer(trial.planner, taken, starting)
        if not (allocation or jobs) and time.monotonic() - idle_since > _PATIENCE_SECONDS:
            raise InputError(f"the cluster no longer has room for {trial.name}")
        return allocation

    def _start(self, trial: Trial, allocation: Allocation) -> Job:
        place = inside(self._folder.place, trial.name)
        given = {name: value for name, value in self._given.items() if name not in trial.unused}
        if given.get("record"):
            given["record"] = inside(given["record"], trial.name)
        files = store_at(place).sizes()
        if resumes := "config.yaml" in files:
            stored = storable(given)  # the run has not kept the secrets of its URIs
            again = {
                n: v
                for n, v in given.items()
                if n in Config.marked(Mark.PLACEMENT) or v != stored[n]
            }
            command = ["resume", place, *_flags(again)]
        else:
            if files and not is_uri(place):  # it holds something, but no run
                Path(place).rename(stamped(f"{place}-abandoned"))
            command = [*_flags(given | {"env": trial.env, "seed": trial.seed, "out": place})]
        env = os.environ | (
            {"CUDA_VISIBLE_DEVICES": ",".join(allocation.gpus)} if allocation.cores else {}
        )
        with (log := self._folder.logs / f"{trial.name}.log").open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, ROOT / "launch.py", *command, *["--trust"] * trust.is_trusting()],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=env,
                process_group=0,  # so that it gets each signal once, from here
            )
        if allocation.cores:
            os.sched_setaffinity(process.pid, allocation.cores)
        self._say(f"{trial.name}: {'resumed' if resumes else 'started'}")
        return Job(process, allocation, log)

    def _conclude(self, trial: Trial, job: Job) -> bool:
        summary, code = self._folder.summary(trial.name), job.process.returncode
        if code or summary.get("status") != "finished":
            errors = re.findall(r"(?m)^error: (.*)", job.output())
            reason = errors[-1] if errors else f"it ended early, with exit code {code}"
            self._say(f"{trial.name}: failed: {reason}")
            return False
        score = "no score" if summary["score"] is None else f"score {score_text(summary['score'])}"
        self._say(f"{trial.name}: finished, {score} after {summary['seconds']:,.0f} s")
        return True
