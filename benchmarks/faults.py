"""Put the default Pong run through faults, beside one without; and kill a driver twenty times.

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

ACTOR_SECONDS = 30  # between kills of an actor
DRIVER_KILLS = 20
SHARD_AT = 0.3  # this and the next are shares of the run's steps
LEARNER_AT = 0.6


def pong(run: RunFolder, disturbed: bool) -> tuple[float, int]:
    """Train, and return the seconds from the first step to the last, and the leftovers."""
    watched = Watched(run, "--algo=rainbow", "--out", run.path)
    due = time.monotonic()
    faults = {"shard": SHARD_AT, "learner": LEARNER_AT}
    budget = ALGORITHMS["rainbow"].presets["quick"]["steps"]
    while watched.running(1):
        if not disturbed:
            continue
        steps = watched.steps()
        if steps == 0:
            continue
        if time.monotonic() >= due and steps < budget and watched.kill("actor"):
            due = time.monotonic() + ACTOR_SECONDS
        for role, share in list(faults.items()):
            if steps >= share * budget and watched.kill(role):
                del faults[role]
    watched.finish()
    summary = run.summary()
    left = watched.leftovers()
    seconds = summary["seconds"] + summary["lost_seconds"]
    restarts = ", ".join(f"{summary[f'{n}_restarts']} {n}" for n in ("actor", "shard", "learner"))
    print(f"{run.path.name}: {seconds:.0f} s; restarts: {restarts}", flush=True)
    return seconds, left


def workers(folder: Path) -> bool:
    """Compare a run that loses workers with one that does not. Tell whether the targets are met."""
    runs = [RunFolder(folder / name) for name in ("disturbed", "undisturbed")]
    seconds, left = pong(runs[0], disturbed=True)
    calm, _ = pong(runs[1], disturbed=False)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda run: json.loads(launch("eval", run.path, "--json")), runs)
        score, unharmed = (result["mean"] for result in results)
    print(f"Undisturbed score: {unharmed:.2f}")
    met = [
        verdict("Score", score, 18),
        verdict("Times as long", seconds / calm, 1.5, at_most=True),
        verdict("Processes and files left", left, 0, at_most=True),
    ]
    return all(met)


def _is_saving(run: RunFolder) -> bool:
    return any(run.path.glob("checkpoints/.*.partial"))


def driver(folder: Path) -> bool:
    """Kill and resume a driver many times, and tell whether the targets are met.

    Saves come every two seconds, and every other kill waits for one to be under way.
    """
    run = RunFolder(folder / "killed")
    rng = random.Random(0)
    command: tuple[object, ...] = ("--algo=rainbow", "--out", run.path, "--eval-episodes=0")
    command += ("--save-every-minutes=0.033", "--log-every-seconds=0.5")
    resumed = left = in_saves = 0
    for kill in range(DRIVER_KILLS + 1):
        before = run.checkpoint_names()[-1:]
        watched = Watched(run, *command)
        while watched.running(0.1) and run.checkpoint_names()[-1:] == before:
            pass
        if kill > 0 and watched.running(0):
            resumed += 1
        watched.running(rng.uniform(0, 4))
        while kill % 2 == 1 and not _is_saving(run) and watched.running(0):
            pass
        with suppress(psutil.NoSuchProcess):
            watched.driver.kill()
        watched.driver.wait()
        if _is_saving(run):
            in_saves += 1
        left += watched.leftovers()
        run.checkpoint().verify()
        command = ("resume", run.path)
    print(f"{in_saves} kills fell in a save; the run is at {watched.steps():,} steps")
    met = verdict(f"Of {DRIVER_KILLS} kills, resumed and saved again", resumed, DRIVER_KILLS)
    return verdict("Processes and files left", left, 0, at_most=True) and met


def main() -> int:
    """Run the chosen parts, and return 1 if a target is missed."""
    parts = {"workers": workers, "driver": driver}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().parts
    folder = new_folder("faults")
    print(machine(), flush=True)
    met = [parts[name](folder) for name in chosen]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
