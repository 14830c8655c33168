"""Every env with every seed. Each run is an ordinary command, in a process of its own."""

import hashlib
import json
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
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from actors.envs import probe
from cluster.backend import InlineBackend
from cluster.connection import cluster_address, open_backend
from cluster.embedded import ROOT
from cluster.monitor import Terminal, program
from cluster.origins import check_dataset, default_preset, resolve
from cluster.placement import make_plan
from cluster.room import Berth, ClusterRoom, MachineRoom, Planner, Room
from cluster.run_folder import RunFolder, name_for
from cluster.training import INTRODUCTION, deferred_signals
from learners.config import PLACEMENT, RunConfig
from learners.registry import ALGORITHMS
from learners.settings import build_config
from replay.errors import InputError
from replay.stores import check_place, is_uri, store_at

MAX_RUNS = 1_000
SETTINGS_FILE = "grid.json"
_PATIENCE_SECONDS = 15  # for a cluster to free what the last run held


@dataclass(frozen=True, eq=False)
class Cell:
    name: str
    env: str
    seed: int
    planner: Planner


@dataclass(frozen=True)
class Job:
    process: "subprocess.Popen[bytes]"
    berth: Berth
    log: Path

    def starting(self) -> bool:
        return INTRODUCTION.encode() not in self.log.read_bytes()


def run_grid(
    settings: Mapping[str, Any], envs: Sequence[str], seeds: Sequence[str], out: str | None
) -> int:
    """Either list may be empty, which leaves that setting as it is."""
    if (count := max(len(envs), 1) * max(len(seeds), 1)) > MAX_RUNS:
        raise InputError(f"{count:,} runs are more than the {MAX_RUNS:,} that a grid may have")
    config, terminal = build_config(settings), Terminal()
    numbers = [build_config({**settings, "seed": seed}).seed for seed in seeds] or [config.seed]
    cells = _cells(settings, envs, numbers)  # a mistake is named before any wait
    with ExitStack() as stack:
        room: Room
        if cluster_address(config):
            backend = stack.enter_context(open_backend(config, terminal, bool))
            room, preset = ClusterRoom(backend), default_preset(config, backend)
            # A run that came when the GPUs were taken would choose otherwise.
            settings = {**settings, "preset": resolve(settings, preset).preset}
            cells = _cells(settings, envs, numbers)
        else:
            room = MachineRoom(InlineBackend().nodes()[0], config.inline)
        for cell in cells:
            cell.planner(room.nodes)
        grid = Grid(settings, out, room, terminal)
        stack.enter_context(RunFolder(grid.logs).lock())
        return grid.run(cells, stack.enter_context(deferred_signals()))


def _cells(settings: Mapping[str, Any], envs: Sequence[str], seeds: Sequence[int]) -> list[Cell]:
    """Seed by seed, so that a grid that is stopped early has tried every env."""
    planners: dict[str, Planner] = {}
    for choice in [{"env": env} for env in envs] or [{}]:
        config = resolve({**settings, **choice})
        spec, frame_bytes = probe(config)
        check_dataset(config, spec)
        needs = ALGORITHMS[config.algo].needs(config, spec)
        planners[config.env] = partial(make_plan, config, needs, frame_bytes)
    names = {env: name_for(env) for env in planners}
    if len(set(names.values())) < len(names):
        raise InputError(f"two of {', '.join(names)} would have the same folder")
    return [
        Cell(f"{names[env]}-seed{seed}", env, seed, planner)
        for seed in dict.fromkeys(seeds)
        for env, planner in planners.items()
    ]


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        flag = name.replace("_", "-")
        yield f"--{'' if value else 'no-'}{flag}" if type(value) is bool else f"--{flag}={value}"


class Grid:
    def __init__(
        self, settings: Mapping[str, Any], out: str | None, room: Room, terminal: Terminal
    ) -> None:
        config: RunConfig = build_config(settings)
        self._given = config.model_dump(include=set(settings))
        self._room, self._say = room, terminal.print
        shared = config.model_dump(exclude={"env", "seed", *PLACEMENT})
        # Named after its settings, so that the same command finds it again.
        digest = hashlib.sha256(json.dumps([shared, out]).encode()).hexdigest()[:8]
        home = Path("runs", f"{config.algo}-grid-{digest}")
        self.place = out.rstrip("/") if out else str(home)
        self.logs = (home if is_uri(self.place) else Path(self.place)) / "logs"
        self._claim(shared)

    def _claim(self, shared: dict[str, Any]) -> None:
        store = store_at(self.place)
        if SETTINGS_FILE not in store.sizes():
            check_place(self.place, "choose another --out")
            store.write(SETTINGS_FILE, [json.dumps(shared, indent=1).encode()])
        saved = json.loads(b"".join(store.read(SETTINGS_FILE)))
        for name in (name for name in shared if saved.get(name, shared[name]) != shared[name]):
            raise InputError(
                f"{name} = {shared[name]!r}, but the grid in {self.place} has {saved[name]!r}; "
                "choose another --out"
            )

    def _place_of(self, cell: Cell) -> str:
        return _inside(self.place, cell.name)

    def _summary(self, cell: Cell) -> dict[str, Any]:
        store = store_at(self._place_of(cell))
        found = "summary.json" in store.sizes()
        return dict(json.loads(b"".join(store.read("summary.json")))) if found else {}

    def run(self, cells: Sequence[Cell], signals: list[int]) -> int:
        waiting = [cell for cell in cells if self._summary(cell).get("status") != "finished"]
        self._say(
            f"Grid folder: {self.place}; {len(cells)} run(s), {len(cells) - len(waiting)} of them "
            f"finished. Their output goes to {self.logs}"
        )
        jobs: dict[Cell, Job] = {}
        failed, idle_since = 0, time.monotonic()
        try:
            while (waiting or jobs) and not signals:
                for cell in [cell for cell, job in jobs.items() if job.process.poll() is not None]:
                    failed += not self._conclude(cell, jobs.pop(cell))
                    idle_since = time.monotonic()
                if waiting and (berth := self._berth(waiting[0], [*jobs.values()], idle_since)):
                    cell = waiting.pop(0)
                    jobs[cell] = self._start(cell, berth)
                else:
                    time.sleep(0.2)
        finally:
            for job in jobs.values():  # each saves, as it does on Ctrl-C
                job.process.send_signal(signal.SIGTERM)
            for job in jobs.values():
                job.process.wait()
        if signals or failed:
            state = "Stopped" if signals else f"{failed} run(s) failed"
            self._say(f"{state}; the same command goes on with what is not finished")
            return 128 + signals[0] if signals else 1
        self._say(f"To compare them: {shlex.join([*program(), 'report', self.place])}")
        return 0

    def _berth(self, cell: Cell, jobs: Sequence[Job], idle_since: float) -> Berth | None:
        taken, starting = [job.berth for job in jobs], any(job.starting() for job in jobs)
        berth = self._room.offer(cell.planner, taken, starting)
        if not (berth or jobs) and time.monotonic() - idle_since > _PATIENCE_SECONDS:
            raise InputError(f"the cluster no longer has room for {cell.name}")
        return berth

    def _start(self, cell: Cell, berth: Berth) -> Job:
        place, given = self._place_of(cell), dict(self._given)
        files = store_at(place).sizes()
        if resumes := "config.yaml" in files:
            command = ["resume", place, *_flags({n: given[n] for n in PLACEMENT if n in given})]
        else:
            if files and not is_uri(place):  # stopped while it made its dataset
                Path(place).rename(f"{place}-abandoned-{datetime.now():%Y%m%d-%H%M%S}")
            if given.get("record"):
                given["record"] = _inside(given["record"], cell.name)
            command = [*_flags(given | {"env": cell.env, "seed": cell.seed, "out": place})]
        env = os.environ | ({"CUDA_VISIBLE_DEVICES": ",".join(berth.gpus)} if berth.cores else {})
        with (log := self.logs / f"{cell.name}.log").open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, ROOT / "launch.py", *command], stdout=file, stderr=file, env=env
            )
        if berth.cores:
            os.sched_setaffinity(process.pid, berth.cores)
        self._say(f"{cell.name}: {'resumed' if resumes else 'started'}")
        return Job(process, berth, log)

    def _conclude(self, cell: Cell, job: Job) -> bool:
        if code := job.process.returncode:
            errors = re.findall(r"(?m)^error: (.*)", job.log.read_text(errors="replace"))
            self._say(f"{cell.name}: failed: {errors[-1] if errors else f'exit code {code}'}")
        else:
            summary = self._summary(cell)
            score = "no score" if summary["score"] is None else f"score {summary['score']:.1f}"
            self._say(f"{cell.name}: finished, {score} after {summary['seconds']:,.0f} s")
        return not code


def _inside(place: str, name: str) -> str:
    """A URI's options stay at its end."""
    folder, mark, options = place.partition("?") if is_uri(place) else (place, "", "")
    return f"{folder.rstrip('/')}/{name}{mark}{options}"
