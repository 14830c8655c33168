"""The default Pong run through faults, beside one without; and a driver killed twenty times.

About 40 minutes on two cores. Only processes of the runs that this starts are killed.
"""

import argparse
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from playfield.benchmarks.common import Watched, launch, machine, new_folder, verdict
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.registry import ALGORITHMS

ACTOR_SECONDS, DRIVER_KILLS = 30, 20
SHARD_AT, LEARNER_AT = 0.3, 0.6  # shares of the run's steps


def pong(run: RunFolder, disturbed: bool) -> tuple[float, int]:
    """The seconds from the first step to the last, and what was left behind."""
    watched, due = Watched(run, "--algo=rainbow", "--out", run.path), time.monotonic()
    faults = {"shard": SHARD_AT, "learner": LEARNER_AT}
    budget = ALGORITHMS["rainbow"].presets["quick"]["steps"]
    while watched.running(1):
        if not (disturbed and (steps := watched.steps())):
            continue
        if time.monotonic() >= due and steps < budget and watched.kill("actor"):
            due = time.monotonic() + ACTOR_SECONDS
        for role, share in list(faults.items()):
            if steps >= share * budget and watched.kill(role):
                del faults[role]
    watched.finish()
    summary = run.summary()
    left, seconds = watched.leftovers(), summary["seconds"] + summary["lost_seconds"]
    restarts = ", ".join(f"{summary[f'{n}_restarts']} {n}" for n in ("actor", "shard", "learner"))
    print(f"{run.path.name}: {seconds:.0f} s; restarts: {restarts}", flush=True)
    return seconds, left


def workers(folder: Path) -> bool:
    runs = [RunFolder(folder / name) for name in ("disturbed", "undisturbed")]
    (seconds, left), (calm, _) = pong(runs[0], True), pong(runs[1], False)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda run: json.loads(launch("eval", run.path, "--json")), runs)
        score, unharmed = (result["mean"] for result in results)
    print(f"Undisturbed score: {unharmed:.2f}")
    met = verdict("Score", score, 18), verdict("Times as long", seconds / calm, 1.5, at_most=True)
    return verdict("Processes and files left", left, 0, at_most=True) and all(met)


def driver(folder: Path) -> bool:
    """Saves come every two seconds, and every other kill waits for one to be under way."""
    run, rng = RunFolder(folder / "killed"), random.Random(0)
    command: tuple[object, ...] = ("--algo=rainbow", "--out", run.path, "--eval-episodes=0")
    command += ("--save-every-minutes=0.033", "--log-every-seconds=0.5")
    resumed = left = in_saves = 0
    for kill in range(DRIVER_KILLS + 1):
        before, watched = run.checkpoint_names()[-1:], Watched(run, *command)
        while watched.running(0.1) and run.checkpoint_names()[-1:] == before:
            pass
        resumed += kill > 0 and watched.running(0)
        watched.running(rng.uniform(0, 4))
        while kill % 2 and not any(run.path.glob("checkpoints/.*.partial")) and watched.running(0):
            pass
        with suppress(psutil.NoSuchProcess):
            watched.driver.kill()
        watched.driver.wait()
        in_saves += any(run.path.glob("checkpoints/.*.partial"))
        left += watched.leftovers()
        run.checkpoint().verify()
        command = ("resume", run.path)
    print(f"{in_saves} kills fell in a save; the run is at {watched.steps():,} steps")
    met = verdict(f"Of {DRIVER_KILLS} kills, resumed and saved again", resumed, DRIVER_KILLS)
    return verdict("Processes and files left", left, 0, at_most=True) and met


def main() -> int:
    parts = {"workers": workers, "driver": driver}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    chosen, folder = parser.parse_args().parts, new_folder("faults")
    print(machine(), flush=True)
    met = [parts[name](folder) for name in chosen]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
