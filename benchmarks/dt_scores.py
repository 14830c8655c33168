"""Score DT-RWKV's `quick` preset, trained on all the episodes of one default Rainbow run on Pong.

About an hour on two cores. Runs that are already in FOLDER are not trained again.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from statistics import correlation, fmean, stdev

from playfield.benchmarks.common import (
    finished_run,
    launch,
    machine,
    new_folder,
    quick_budget,
    verdict,
)
from playfield.cluster.run.folder import RunFolder

EPISODES = 30
MINUTES = 20
TARGETS = -20, -10, 0, 10, 20
PARTS = ("score", "targets", "hidden", "finetune")
# This run's episodes are the data. It is spelled out so that retuning Rainbow does not change them.
SOURCE = (
    *("--algo=rainbow", "--steps=380000", "--tower=small", "--no-pick-from-target-features"),
    *("--n-step=7", "--gamma=0.98", "--noise-sigma=0.25", "--noisy-targets", "--capacity=200000"),
    *("--replay-ratio=4", "--batch-size=64", "--learning-rate=1e-3", "--eval-episodes=0"),
    *("--munchausen=0", "--weight-decay=0", "--rate-decay-start=0.5", "--target-sync-updates=100"),
)


class Runs:
    """These are the runs in one folder, with the dataset that they share. Each is made once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.dataset = folder / "dataset"
        if (folder / "rainbow").exists() or not self.dataset.exists():
            finished_run(folder / "rainbow", *SOURCE, "--record", self.dataset)
        self.facts = json.loads(launch("inspect", self.dataset, "--json"))

    def train(self, name: str, *flags: object) -> RunFolder:
        """Return the finished DT-RWKV run of this name."""
        return finished_run(self.folder / name, "--algo=dt-rwkv", *flags)

    def score(self, name: str, target: int = 20) -> float:
        """Print and return a run's mean score, when it is asked for this return."""
        kept = self.folder / f"{name}-at-{target}.json"
        if not kept.exists():
            flags = f"--episodes={EPISODES}", f"--target-return={target}", "--json"
            kept.write_text(launch("eval", self.folder / name, *flags))
        scores = json.loads(kept.read_text())["scores"]
        error = stdev(scores) / len(scores) ** 0.5
        print(f"{name} at target {target}: {fmean(scores):.1f} +- {error:.1f}", flush=True)
        return fmean(scores)


def rank_correlation(xs: list[float], ys: list[float]) -> float:
    """Return Spearman's correlation. Equal values share the mean of their ranks."""
    ranks = [[sum(y < x for y in own) + own.count(x) / 2 for x in own] for own in (xs, ys)]
    return correlation(ranks[0], ranks[1])


def plot(achieved: list[float], mean: float, path: Path) -> None:
    """Save a chart of the score against the target return."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([-21, 21], [-21, 21], ":", color="grey", label="as asked")
    axes.axhline(mean, linestyle="--", color="grey", label="the dataset's mean")
    axes.plot(TARGETS, achieved, "o-", label=f"mean of {EPISODES} episodes")
    axes.set(xlabel="target return", ylabel="score", title="DT-RWKV on Pong")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> int:
    """Train and score the chosen parts, and return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=new_folder("dt"), metavar="FOLDER")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    print(machine(), flush=True)
    runs = Runs(args.folder)
    facts = runs.facts
    data = "--dataset", runs.dataset
    met = []
    mean = fmean(facts["returns"])
    print(f"Dataset: {facts['episodes']} episodes, {facts['steps']:,} steps, mean {mean:.1f}")
    met.append(verdict("Bytes a step", facts["bytes"] / facts["steps"], 300, at_most=True))

    run = runs.train("all", *data, *quick_budget("dt-rwkv", MINUTES))
    updates = run.summary()["updates"]
    if "score" in args.parts:
        waits = [1 - r["learner_busy"] * (1 - r["data_wait"]) for r in run.metrics() if "loss" in r]
        print(f"{updates:,} updates; held-out loss {run.summary()['held_out_loss']:.3f}")
        print(f"Outside updates, saves included: {100 * fmean(waits):.1f}% of the time")
        waiting = fmean(row["data_wait"] for row in run.metrics() if "loss" in row)
        met.append(verdict("Waiting for data (%)", 100 * waiting, 10, at_most=True))
        met.append(
            verdict("Minutes of training", run.summary()["seconds"] / 60, MINUTES, at_most=True)
        )
        met.append(verdict("Score at target 20", runs.score("all"), 15))
    if "targets" in args.parts:
        with ThreadPoolExecutor(2) as pool:
            achieved = list(pool.map(lambda target: runs.score("all", target), TARGETS))
        plot(achieved, mean, runs.folder / "targets.png")
        met.append(verdict("Rank correlation", rank_correlation(list(TARGETS), achieved), 0.8))
    if "hidden" in args.parts:
        runs.train("hidden", *data, "--no-use-return", f"--steps={updates}")
        runs.score("hidden")
    if "finetune" in args.parts:
        half = sum(steps <= facts["steps"] / 2 for steps in accumulate(facts["lengths"]))
        returns = facts["returns"][:half]
        print(f"First half: {half} episodes, mean {fmean(returns):.1f}, highest {max(returns):g}")
        before = runs.train("half", *data, f"--first-episodes={half}", f"--steps={updates // 2}")
        target = int(before.checkpoint().manifest.config["target_return"])  # the default
        runs.train("tuned", "--finetune", before.path)
        with ThreadPoolExecutor(2) as pool:
            scores = list(pool.map(lambda name: runs.score(name, target), ("half", "tuned")))
        met.append(verdict("Gain from fine-tuning", scores[1] - scores[0], 1))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
