"""Measure `curiosity` on two scenarios, beside a random player and a state model with no memory.

Runs that are already in FOLDER are not trained again.
"""

import argparse
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import fmean

import numpy as np

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.benchmarks.common import launch, machine, new_folder, trained, verdict
from playfield.cluster.run.folder import RunFolder
from playfield.replay.datasets.dataset import DatasetFolder

EPISODES = 30
MINUTES = 15
# What is counted is the rises of a variable. Medikits are not in the game's count of items.
SCENARIOS = {
    "defend_the_center": ("kills", "KILLCOUNT"),
    "health_gathering": ("pick-ups", "HEALTH"),
}


def events(episodes: Path, variable: str) -> tuple[float, float]:
    """Return the mean rises of a variable in the recorded episodes, and in a random player's."""
    dataset = DatasetFolder(episodes)
    rng = np.random.default_rng(0)
    header = dataset.header

    def counted(frames: Iterable[np.ndarray]) -> int:
        values = header.obs.unpack(np.concatenate(list(frames)))["variables"]
        return int((np.diff(values[:, header.protocol["variables"].index(variable)]) > 0).sum())

    ours = [counted(each.frames()) for each in dataset.episodes(dataset.index())]
    random: list[int] = []
    frames: list[np.ndarray] = []
    with closing(make_envs(EnvConfig.model_validate(header.env), [0])) as envs:
        while len(random) < EPISODES:
            step = envs.step(rng.integers(header.num_actions, size=1))
            frames.append(step.frame)
            if step.terminated[0] or step.truncated[0]:
                random.append(counted(frames))
                frames.clear()
    return fmean(ours), fmean(random)


def loss_without_memory(run: Path) -> float:
    """Return the held-out loss of a model with no memory, after as many updates as the run's. All
    are on the run's whole dataset, and a single step follows them."""
    updates = RunFolder(run).checkpoint().read("learner")["updates"]
    flags = "--dataset", run / "dataset", f"--model-updates={updates}", "--steps=1", "--no-memory"
    alone = "--inline", "--learner-threads=1"
    return float(trained(run / "forgetful", "--algo=curiosity", *flags, *alone)["held_out_loss"])


def measure(run: Path, forgetful: float) -> bool:
    """Print a run's figures, and tell whether all meet their targets."""
    summary = RunFolder(run).summary()
    counted, variable = SCENARIOS[run.name]
    if not (run / "games").exists():
        launch("record", run, "--out", run / "games", f"--episodes={EPISODES}", "--inline")
    ours, random = events(run / "games", variable)
    balanced = 100 * summary["held_out_balanced_accuracy"]
    stays = 100 * summary["held_out_stays_balanced_accuracy"]
    loss = summary["held_out_loss"]
    print(
        f"{run.name}: {summary['env_steps']:,} steps; balanced accuracy {balanced:.1f}, and "
        f"{stays:.1f} for `stays`; loss {loss:.4f}, and {forgetful:.4f} with no memory; "
        f"{ours:.2f} {counted}, and {random:.2f} at random"
    )
    met = [
        verdict("  Minutes of training", summary["seconds"] / 60, MINUTES, at_most=True),
        verdict("  Points of balanced accuracy over `stays`", balanced - stays, 20),
        verdict("  Loss over that with no memory", loss / forgetful, 0.999, at_most=True),
        verdict(f"  {counted.capitalize()} over a random player's", ours / random, 2),
    ]
    return all(met)


def main() -> int:
    """Train and measure each scenario, and return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=new_folder("curiosity"), metavar="FOLDER")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    args = parser.parse_args()
    print(machine(), flush=True)
    runs = [args.folder / scenario for scenario in args.scenarios]
    for run in runs:
        trained(run, "--algo=curiosity", f"--env=doom/{run.name}")
    with ThreadPoolExecutor(2) as pool:  # these are not timed
        losses = list(pool.map(loss_without_memory, runs))
    met = [measure(run, loss) for run, loss in zip(runs, losses, strict=True)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
