"""Scores of the default command: Pong on three seeds, Breakout and Space Invaders on one.

About 55 minutes on two cores. Name games to run only those.
"""

import argparse
import json
import sys
from statistics import median

from benchmarks.common import launch, machine, new_folder, verdict

GAMES = {"Pong": (18, (0, 1, 2)), "Breakout": (15, (0,)), "SpaceInvaders": (350, (0,))}
MAX_SECONDS = 600
EPISODES = 30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=list(GAMES), metavar="GAME")
    games = parser.parse_args().games
    folder = new_folder("learning")
    print(machine(), flush=True)
    met = []
    for game in games:
        target, seeds = GAMES[game]
        means, seconds = [], []
        for seed in seeds:
            run = folder / f"{game}-{seed}"
            launch("--algo=rainbow", f"--env={game}NoFrameskip-v4", f"--seed={seed}", "--out", run)
            summary = json.loads((run / "summary.json").read_text())
            # The last checkpoint, on games that played no part in choosing anything.
            result = json.loads(launch("eval", run, "--episodes", EPISODES, "--json"))
            means.append(result["mean"])
            seconds.append(summary["seconds"])
            print(
                f"{game}, seed {seed}: {result['mean']:.1f} (lowest {min(result['scores']):g}, "
                f"highest {max(result['scores']):g}, {result['capped']} capped) after "
                f"{summary['env_steps']:,} steps in {summary['seconds']:.0f} s",
                flush=True,
            )
        met.append(verdict(f"{game}, median score", median(means), target))
        met.append(
            verdict(f"{game}, longest training (s)", max(seconds), MAX_SECONDS, at_most=True)
        )
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
