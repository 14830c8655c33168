"""Score a preset of Rainbow on the Atari-5 games with sticky actions, and on Pong.

A seed of `quick` takes about 40 minutes on two cores. Finished runs in the folder are kept.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from playfield.benchmarks.atari_figure import draw_curves
from playfield.benchmarks.common import (
    compile_graphs,
    launch,
    machine,
    new_folder,
    trained,
    verdict,
)
from playfield.benchmarks.tables import PAGE, add_against, add_write_docs, against, listed, publish
from playfield.cluster.report.humans import ATARI5_WEIGHTS, SCORES, atari5, normalised
from playfield.cluster.run.folder import RunFolder

EPISODES = 30
STEPS = {"quick": 500_000, "standard": 2_500_000}  # 2M and 10M frames
TARGETS = {"quick": 50, "standard": 100}  # of Atari-5, in percent
PONG_TARGET = 15
GAMES = [*ATARI5_WEIGHTS, "pong"]


def title(game: str) -> str:
    """Turn a ROM's name into the one in its env's id."""
    return game.title().replace("_", "")


def flags_of(game: str, preset: str) -> list[str]:
    """Return the flags that train a preset on a game."""
    return ["--algo=rainbow", f"--preset={preset}", f"--env=ALE/{title(game)}-v5", "--device=cpu"]


def train(game: str, seed: int, args: argparse.Namespace) -> RunFolder:
    """Return this run, after training it as far as it still needs."""
    run = RunFolder(args.out / f"{args.preset}-{game}-seed{seed}")
    flags = flags_of(game, args.preset)
    if args.inline:
        flags += ["--inline", "--learner-threads=1", "--capture=always"]
    elif not run.path.exists() and seed == args.seeds[0]:
        compile_graphs(*flags, steps=8000)
    summary = trained(run.path, *flags, f"--seed={seed}", f"--steps={STEPS[args.preset]}")
    print(f"{run.path.name}: {summary['seconds']:.0f} s", flush=True)
    return run


def others_seconds(game: str, args: argparse.Namespace) -> float:
    """Return how long the `quick` of release 0.1.0, which compiles nothing, trains for as many
    frames."""
    steps = STEPS[args.preset]
    flags = *flags_of(game, "quick"), f"--steps={steps}"
    return float(trained(args.out / f"other-{game}-{steps}", *flags, root=args.against)["seconds"])


def score(run: RunFolder) -> float:
    """Return the mean score of a run's last checkpoint."""
    file = run.path.with_suffix(".json")
    if not file.exists():
        file.write_text(launch("eval", run.path, f"--episodes={EPISODES}", "--json"))
    return float(json.loads(file.read_text())["mean"])


def estimate(scores: dict[str, list[float]], seed: int) -> float:
    """Return the Atari-5 estimate of the seed at this index."""
    return float(atari5([normalised(g, np.array([scores[g][seed]])) for g in ATARI5_WEIGHTS]))


def _read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=STEPS, default="quick")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=new_folder("atari"), help="the runs' folder")
    parser.add_argument("--baselines", type=Path, help="published scores; also draws the curves")
    parser.add_argument("--inline", action="store_true", help="a run on each core, with no timing")
    add_against(parser)
    add_write_docs(parser)
    args = parser.parse_args()
    if args.inline and args.against:
        parser.error("--inline runs are not timed, so --against has no use")
    return args


def main() -> int:
    """Print the table, and return 1 if a target is missed."""
    args = _read_flags()
    print(f"{machine()}; the runs are in {args.out}", flush=True)
    runs: dict[str, list[RunFolder]] = {game: [] for game in GAMES}
    others: dict[str, float] = {}
    jobs = [(game, seed) for seed in args.seeds for game in GAMES]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        in_turn = pool.map if args.inline else map
        for (game, _), run in zip(
            jobs, in_turn(lambda job: train(job[0], job[1], args), jobs), strict=True
        ):
            runs[game].append(run)
            if args.against and game in ATARI5_WEIGHTS:
                others[game] = others_seconds(game, args)
        scoring = {game: pool.map(score, own) for game, own in runs.items()}
        scores = {game: list(own) for game, own in scoring.items()}
    seconds = {game: median(run.summary()["seconds"] for run in own) for game, own in runs.items()}

    rows = [["Game", "Random play", "Score", "Human-normalised", "Seconds of training"]]
    for game in GAMES:
        percent = normalised(game, np.array(median(scores[game])))
        time = f"{seconds[game]:.0f}" + (
            f"; the other {others[game]:.0f}" if game in others else ""
        )
        own = listed(scores[game], ",.0f" if SCORES[game][1] > 100 else ".1f")
        rows.append([title(game), f"{SCORES[game][0]:,g}", own, f"{percent:.0f}%", time])
    estimates = [estimate(scores, number) for number in range(len(args.seeds))]
    target = TARGETS[args.preset]
    met = [verdict("Atari-5", median(estimates), target)]
    cell = against(f"{median(estimates):.0f}%", f"{target}%", met[0])
    by_seed = listed(estimates, ".0f") if len(estimates) > 1 else ""
    rows.append(["Atari-5", "", by_seed, cell, ""])
    met.append(verdict("Pong", median(scores["pong"]), PONG_TARGET))
    if others:
        ratio = sum(seconds[game] for game in others) / sum(others.values())
        met.append(verdict("Time over the other checkout's", ratio, 1, at_most=True))
        rows[-1][-1] = against(f"{ratio:.2f}× the other's", "1×", met[-1])
    seeds = ", ".join(map(str, args.seeds))
    how = f"Medians, and then seeds {seeds}" if len(args.seeds) > 1 else f"Seed {seeds} alone"
    publish(f"atari-{args.preset}", [row[:-1] if args.inline else row for row in rows], args, how)
    if args.baselines:
        figure = (PAGE.parent if args.write_docs else args.out) / f"atari-{args.preset}.png"
        draw_curves({title(game): own for game, own in runs.items()}, args.baselines, figure)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
