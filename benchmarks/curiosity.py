"""`curiosity` on two scenarios, beside a random player and a state model with no memory.

Runs that are already in FOLDER are not trained again.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path
from statistics import fmean

import numpy as np

from actors.config import EnvConfig
from actors.envs import make_envs
from benchmarks.common import launch, machine, new_folder, trained, verdict
from cluster.run_folder import RunFolder
from replay.dataset import Dataset

EPISODES, MINUTES = 30, 15
SCENARIOS = "defend_the_center", "defend_the_line"


def kills(games: Path) -> tuple[float, float]:
    """In a recorded game, and in a random player's under the same rules."""
    dataset, rng = Dataset(games), np.random.default_rng(0)
    header = dataset.header

    def counted(frames: np.ndarray) -> float:
        place = header.protocol["variables"].index("KILLCOUNT")
        return float(header.obs.unpack(frames)["variables"][-1, place])

    ours = [counted(list(each.frames())[-1]) for each in dataset.episodes(dataset.index())]
    random: list[float] = []
    with closing(make_envs(EnvConfig.model_validate(header.env), [0])) as envs:
        while len(random) < EPISODES:
            step = envs.step(rng.integers(header.num_actions, size=1))
            random += [counted(step.frame)] * bool(step.terminated[0] or step.truncated[0])
    return fmean(ours), fmean(random)


def measure(run: Path, scenario: str) -> bool:
    summary = trained(run, "--algo=curiosity", f"--env=doom/{scenario}")
    if not (run / "games").exists():
        launch("record", run, "--out", run / "games", f"--episodes={EPISODES}")
    ours, random = kills(run / "games")
    # The same games and as many updates, all on the whole dataset; one step follows them.
    updates = RunFolder(run).checkpoint().read("learner")["updates"]
    flags = "--dataset", run / "dataset", f"--model-updates={updates}", "--steps=1"
    forgetful = trained(run / "forgetful", "--algo=curiosity", *flags, "--no-memory")[
        "held_out_loss"
    ]
    balanced, stays = (100 * summary[f"held_out_{n}balanced_accuracy"] for n in ("", "stays_"))
    print(
        f"{scenario}: {summary['env_steps']:,} steps; balanced accuracy {balanced:.1f}, and "
        f"{stays:.1f} for `stays`; loss {summary['held_out_loss']:.4f}, and {forgetful:.4f} with "
        f"no memory; {ours:.2f} kills, and {random:.2f} at random"
    )
    met = [
        verdict("  Minutes of training", summary["seconds"] / 60, MINUTES, at_most=True),
        verdict("  Points of balanced accuracy over `stays`", balanced - stays, 20),
        verdict(
            "  Loss over that with no memory", summary["held_out_loss"] / forgetful, 0.999, True
        ),
        verdict("  Kills over a random player's", ours / random, 2),
    ]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=new_folder("curiosity"), metavar="FOLDER")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    args = parser.parse_args()
    print(machine(), flush=True)
    met = [measure(args.folder / scenario, scenario) for scenario in args.scenarios]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
