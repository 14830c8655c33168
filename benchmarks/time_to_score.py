"""Give each peer 20 minutes on games with sticky actions, and time Playfield to the best score.

Every side's score is the mean of its last 20 training episodes, and a peer is credited with the
highest that it ever has. Each game takes 105 minutes. Finished turns in the folder are kept.
"""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from playfield.benchmarks.common import (
    compile_graphs,
    machine,
    new_folder,
    peer,
    trained,
    verdict,
)
from playfield.benchmarks.tables import add_write_docs, against, publish
from playfield.cluster.report.humans import SCORES

GAMES = {"Pong": "pong", "Qbert": "qbert", "NameThisGame": "name_this_game"}
RECENT_EPISODES = 20
TARGET = 10  # times sooner than the peer's whole turn


class Peer(NamedTuple):
    """A peer is a module of `peers/`, with the flags that arrange it on two cores."""

    title: str
    module: str
    flags: str = ""
    venv: str = "peers"


PEERS = {
    "sb3": Peer("Stable-Baselines3's PPO", "sb3_ppo"),
    "sample-factory": Peer(
        "Sample Factory's APPO",
        "sample_factory_atari",
        "--num_workers=2 --num_envs_per_worker=4 --set_workers_cpu_affinity=False",
        "sample-factory",
    ),
    "rllib-ppo": Peer("RLlib's PPO", "rllib_atari", "--example=ppo --runners=2 --threads=2"),
    "rllib-impala": Peer("RLlib's IMPALA", "rllib_atari", "--example=impala"),
    "rllib-appo": Peer("RLlib's APPO", "rllib_atari", "--example=appo"),
}


class Curve(NamedTuple):
    """A curve has the mean of the recent episodes, from the time at which there are enough."""

    seconds: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, episodes: Iterable[tuple[float, float]]) -> "Curve":
        """Build the curve of episodes, each given as the seconds at its end and its score."""
        seconds, scores = np.array(sorted(episodes)).reshape(-1, 2).T
        sums = np.cumsum([0, *scores])
        means = (sums[RECENT_EPISODES:] - sums[:-RECENT_EPISODES]) / RECENT_EPISODES
        return cls(seconds[RECENT_EPISODES - 1 :], means)

    def best(self, seconds: float) -> float:
        """Return the highest score within this time, or minus infinity if there is none."""
        return float(self.scores[self.seconds <= seconds].max(initial=-np.inf))

    def seconds_to(self, score: float) -> float:
        """Return when this score was first reached, or infinity if it never was."""
        return float(self.seconds[self.scores >= score].min(initial=np.inf))


def _rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def peers_curve(name: str, game: str, seconds: int, seed: int, folder: Path) -> Curve:
    """Train a peer, unless the folder has its finished turn."""
    log = (folder / f"{game}-{name}-{seconds}s-seed{seed}.jsonl").absolute()
    ending = log.with_suffix(".json")
    if not ending.exists():
        log.write_text("")
        _, module, arrangement, venv = PEERS[name]
        flags = f"--game={GAMES[game]}", f"--log={log}", f"--seed={seed}"
        ending.write_text(json.dumps(peer(module, arrangement, seconds, venv, flags)))
    began = json.loads(ending.read_text())["began"]
    return Curve.of((row["time"] - began, row["score"]) for row in _rows(log))


def our_curve(game: str, seed: int, folder: Path) -> Curve:
    """Train the default Rainbow, unless the folder has that run."""
    run = folder / f"{game}-playfield-seed{seed}"
    flags = "--algo=rainbow", f"--env=ALE/{game}-v5"
    if not run.exists():
        compile_graphs(*flags, steps=8000)
    trained(run, *flags, f"--seed={seed}", "--device=cpu")
    return Curve.of((row["seconds"], row["score"]) for row in _rows(run / "scores.jsonl"))


def compare(game: str, args: argparse.Namespace) -> tuple[list[str], bool]:
    """Return a game's column of the table, and whether it meets the target."""
    seconds = round(60 * args.minutes)
    scores = []
    for name in args.peers:
        scores.append(peers_curve(name, game, seconds, args.seed, args.out).best(seconds))
        print(f"{game}, {PEERS[name].title}: {scores[-1]:,.1f}", flush=True)
    if max(scores) == -np.inf:
        sys.exit(f"no peer finished {RECENT_EPISODES} episodes of {game}; give more --minutes")
    ours = our_curve(game, args.seed, args.out)
    needed = ours.seconds_to(max(scores))
    met = verdict(f"{game}, times sooner", seconds / needed, TARGET)
    figures = [SCORES[GAMES[game]][0], *scores, ours.best(seconds / TARGET), ours.best(seconds)]
    cells = [f"{each:,.1f}" if np.isfinite(each) else "too few episodes" for each in figures]
    time = f"{needed:.0f} s" if np.isfinite(needed) else "never"
    return [game, *cells, against(time, f"{seconds / TARGET:.0f} s", met)], met


def main() -> int:
    """Print the table, and return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--minutes", type=float, default=20, help="of each peer's turn")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=new_folder("time-to-score"), help="the folder")
    add_write_docs(parser)
    args = parser.parse_args()
    print(f"{machine()}; the turns are in {args.out}", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    columns, met = zip(*(compare(game, args) for game in args.games), strict=True)
    heads = ["Score", "Random play, as published", *(PEERS[name].title for name in args.peers)]
    heads += ["Playfield in a tenth of the time", "Playfield's whole run"]
    heads += ["Playfield's time to the best peer's score"]
    how = f"One turn of {args.minutes:g} minutes for each peer, with seed {args.seed}"
    publish("time-to-score", list(zip(heads, *columns, strict=True)), args, how)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
