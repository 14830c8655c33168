"""Measure the default `styles` command on its scripted players, beside a single head.

Three seeds run at once, each inline on one thread, which makes them repeatable.
Runs that are already in FOLDER are not trained again.
"""

import argparse
import csv
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from playfield.benchmarks.common import launch, machine, new_folder, trained, verdict
from playfield.learners.styles.scripts import PLAYERS, grey, ship_column
from playfield.replay.datasets.dataset import DatasetFolder, Selection

EPISODES = 30
MINUTES = 10
NAMES = list(PLAYERS)
LEAST_GAP = 2  # a head must be this many times as far from any other player as from its own


def habits(path: Path, numbers: list[int] | None = None) -> np.ndarray:
    """Return three figures of these episodes, each from 0 to 1: the ship's mean place between the
    walls, the share of its steps in which it moves, and the share in which the stick is pushed."""
    dataset = DatasetFolder(path)
    columns = []
    actions = []
    for listed in dataset.split(Selection())[0]:
        if numbers is None or listed.number in numbers:
            episode = dataset.episode(listed)
            for piece in episode.frames():
                # Of every eight frames, the first and the third show whether the ship moves.
                eights = piece[: len(piece) // 8 * 8].reshape(-1, 8, piece.shape[1])
                screens = grey(dataset.header.obs, eights[:, [0, 2]])
                columns += [list(map(ship_column, pair)) for pair in screens]
            actions += episode.actions.tolist()
    before, after = np.array([pair for pair in columns if all(pair)]).T
    pushed = np.mean(np.array(actions) > 1)
    return np.array([(before.mean() - 19) / 43, np.mean(before != after), pushed])


def train(path: Path, *flags: object) -> dict[str, Any]:
    """Return the summary of a finished inline run of `styles`."""
    return trained(path, "--algo=styles", "--inline", "--learner-threads=1", *flags)


def play(run: Path, stage: int, head: int) -> tuple[float, np.ndarray]:
    """Record one head's episodes, and return their mean score and their habits."""
    episodes = run / f"stage-{stage}-style-{head}"
    if not episodes.exists():
        flags = f"--stage={stage}", f"--style={head}", f"--episodes={EPISODES}", "--inline"
        launch("record", run, "--out", episodes, *flags)
    return fmean(json.loads(launch("inspect", episodes, "--json"))["scores"]), habits(episodes)


def table(path: Path) -> list[dict[str, str]]:
    """Return the rows of a CSV file."""
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def measure(run: Path, demonstrations: Path) -> dict[str, float]:
    """Match each head with a scripted player, and return how well they agree in each stage."""
    truth = [NAMES.index(row["player"]) for row in table(demonstrations / "players.csv")]
    rows = [row for row in table(run / "episodes.csv") if row["held_out"] == "True"]

    def right(players: tuple[int, ...]) -> float:
        return fmean(players[int(row["style"])] == truth[int(row["episode"])] for row in rows)

    players = max(permutations(range(3)), key=right)  # of each head
    own = [[n for n, each in enumerate(truth) if each == player] for player in players]
    wanted = np.stack([habits(demonstrations / "dataset", numbers) for numbers in own])
    figures = {"right": 100 * right(players)}
    scores = {}
    for stage in (1, 2):
        played = [play(run, stage, head) for head in range(3)]
        gaps = []
        for head, (score, shown) in enumerate(played):
            distances = np.linalg.norm(wanted - shown, axis=1)
            gaps.append(np.delete(distances, head).min() / distances[head])
            print(
                f"  {run.name}, stage {stage}, {NAMES[players[head]]}: score {score:.0f}, "
                f"habits {shown.round(2)}, the script's {wanted[head].round(2)}"
            )
        scores[stage] = fmean(score for score, _ in played)
        figures[f"gap {stage}"] = min(gaps)
    return figures | {"first": scores[1], "second": scores[2], "gain": scores[2] / scores[1] - 1}


def one_seed(folder: Path, seed: int) -> dict[str, float]:
    """Train the mixture and a single head with this seed, and return their figures."""
    run = folder / f"seed-{seed}"
    summary = train(run, f"--seed={seed}")
    # One head, for as many updates as the mixture has, with the same schedule.
    flags = "--heads=1", "--first-stage-share=1", f"--steps={summary['updates'] // 2}"
    single = train(run / "single", f"--seed={seed}", "--dataset", run / "dataset", *flags)
    figures = measure(run, run) | {"minutes": summary["seconds"] / 60}
    figures |= {"loss": summary["held_out_loss"], "single": single["held_out_loss"]}
    print(f"Seed {seed}:", *(f"{name} {value:.4g};" for name, value in figures.items()), flush=True)
    return figures


def main() -> int:
    """Print the medians over the seeds, and return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=new_folder("styles"), metavar="FOLDER")
    folder = parser.parse_args().folder
    print(machine(), flush=True)
    with ThreadPoolExecutor() as pool:
        seeds = list(pool.map(one_seed, [folder] * 3, range(3)))
    middle = {name: median(each[name] for each in seeds) for name in seeds[0]}
    ahead = median(each["single"] - each["loss"] for each in seeds)
    met = [
        verdict("Minutes of training", middle["minutes"], MINUTES, at_most=True),
        verdict("Held-out episodes given to their player (%)", middle["right"], 90),
        verdict("Least gap between habits, first stage", middle["gap 1"], LEAST_GAP),
        verdict("Least gap between habits, second stage", middle["gap 2"], LEAST_GAP),
        verdict("Log-likelihood over a single head's, in nats a step", ahead, 0.001),
        verdict("Gain of the second stage (%)", 100 * middle["gain"], 10),
    ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
