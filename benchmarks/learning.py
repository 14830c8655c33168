"""Score the last checkpoint of each `quick` preset, on episodes that chose nothing.

All of them take about two hours on two cores. Name algorithms or envs to run only those.
"""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.benchmarks.common import launch, machine, new_folder, quick_budget, verdict
from playfield.cluster.run.folder import RunFolder

EPISODES = 30


class Target(NamedTuple):
    """A target is the score that an algorithm should reach on an env, in a given time."""

    algo: str
    env: str
    score: float
    minutes: int  # of training, at most
    seeds: tuple[int, ...] = (0,)
    times_random: bool = False  # the score is a multiple of a random player's


TARGETS = (
    Target("rainbow", "SpaceInvadersNoFrameskip-v4", 350, 10),
    Target("rainbow", "BreakoutNoFrameskip-v4", 15, 10),
    Target("rainbow", "PongNoFrameskip-v4", 18, 5, seeds=(0, 1, 2, 3, 4)),
    Target("rainbow", "doom/basic", 70, 5),
    Target("rainbow", "hexagon", 5, 10, times_random=True),
    Target("a2c", "doom/basic", 75, 2),
    Target("a2c", "doom/defend_the_center", 12, 5),
    Target("a2c", "PongNoFrameskip-v4", 15, 15),
    Target("a2c", "SpaceInvadersNoFrameskip-v4", 350, 10),
)


def random_score(env: str) -> float:
    """Return a random player's mean score, over the first episode of each of 1,000 envs."""
    rng = np.random.default_rng(0)
    scores = np.full(1000, np.nan)
    with closing(make_envs(EnvConfig.model_validate({"env": env}), range(len(scores)))) as envs:
        while np.isnan(scores).any():
            step = envs.step(rng.integers(envs.spec.num_actions, size=len(scores)))
            ended = (step.terminated | step.truncated) & np.isnan(scores)
            scores[ended] = step.score[ended]
    return fmean(scores)


def measure(target: Target, folder: Path) -> bool:
    """Train and score each seed, and tell whether the target is met."""
    name = f"{target.algo} on {target.env}"
    means = []
    seconds = []
    budget = quick_budget(target.algo, target.minutes)
    for seed in target.seeds:
        run = folder / f"{target.algo}-{target.env.replace('/', '-')}-{seed}"
        launch("--algo", target.algo, "--env", target.env, "--seed", seed, "--out", run, *budget)
        summary = RunFolder(run).summary()
        result = json.loads(launch("eval", run, "--episodes", EPISODES, "--json"))
        means.append(result["mean"])
        seconds.append(summary["seconds"])
        print(
            f"{name}, seed {seed}: {result['mean']:.1f} (lowest {min(result['scores']):g}, "
            f"highest {max(result['scores']):g}, {result['capped']} capped; "
            f"{summary['training_score']:.1f} in training) after "
            f"{summary['env_steps']:,} steps in {summary['seconds']:.0f} s",
            flush=True,
        )
    score = median(means)
    what = "median score"
    if target.times_random:
        baseline = random_score(target.env)
        score /= baseline
        what = f"times a random player's {baseline:.2f}"
    in_time = verdict(f"{name}, seconds", max(seconds), 60 * target.minutes, at_most=True)
    is_high_enough = verdict(f"{name}, {what}", score, target.score)
    return is_high_enough and in_time


def main() -> int:
    """Measure the chosen targets, and return 1 if any is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the targets whose names hold all of these")
    words = parser.parse_args().words
    chosen = [each for each in TARGETS if all(word in f"{each.algo} {each.env}" for word in words)]
    if not chosen:
        parser.error("no target has such a name")
    folder = new_folder("learning")
    print(machine(), flush=True)
    met = [measure(target, folder) for target in chosen]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
