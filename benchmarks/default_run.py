"""Time and score the default command as a user meets it, from its start to its exit.

Each seed runs it as it is, with no evaluations, and in the other checkout, in turns. With three
seeds that takes about half an hour on two cores.
"""

import json
import sys
import time
from pathlib import Path
from statistics import median

from playfield.benchmarks.common import ROOT, compile_graphs, launch, machine, new_folder, verdict
from playfield.benchmarks.tables import add_against, against, listed, publish, timing_parser
from playfield.cluster.run.folder import RunFolder

EPISODES = 30
MAX_PERCENT = 5  # of the time, for the evaluations


def wall_seconds(root: Path, out: Path, seed: int, *flags: str) -> float:
    """Run a checkout's default command, and return how long it took."""
    began = time.monotonic()
    launch("--algo=rainbow", f"--seed={seed}", "--out", out, *flags, root=root)
    seconds = time.monotonic() - began
    print(f"{out.name}: {seconds:.0f} s", flush=True)
    return seconds


def score(root: Path, run: Path) -> float:
    """Return the mean score of a run's last checkpoint, in its own checkout."""
    printed = launch("eval", run, f"--episodes={EPISODES}", "--json", root=root)
    return float(json.loads(printed)["mean"])


def main() -> int:
    """Print the table, and return 1 if the evaluations cost more than their target."""
    parser = timing_parser(__doc__, 0)
    add_against(parser)
    args = parser.parse_args()
    print(machine())
    compile_graphs("--algo=rainbow", steps=8000)
    folder = new_folder("default")
    arms = {"This checkout": (ROOT, []), "With no evaluations": (ROOT, ["--eval-episodes=0"])}
    if args.against:
        arms["The other"] = args.against, []
    seeds = range(args.rounds)
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    runs: dict[str, list[Path]] = {name: [] for name in arms}
    for seed in seeds:
        for number, (name, (root, flags)) in enumerate(arms.items()):
            runs[name].append(folder / f"arm{number}-seed{seed}")
            seconds[name].append(wall_seconds(root, runs[name][-1], seed, *flags))
    rows = [["The default command", "Seconds of training", "Seconds, from start to exit", "Score"]]
    for name, (root, _) in arms.items():
        scores = [score(root, run) for run in runs[name]]
        training = [RunFolder(run).summary()["seconds"] for run in runs[name]]
        times = listed(training, ".0f"), listed(seconds[name], ".0f")
        rows.append([name, *times, listed(scores, ".1f")])
    default, without, *_ = seconds.values()
    percent = median(100 * (1 - b / a) for a, b in zip(default, without, strict=True))
    met = verdict("Percent of the time that evaluations cost", percent, MAX_PERCENT, at_most=True)
    rows.append(["All evaluations and the video", "", against(f"{percent:.1f}%", "5%", met), ""])
    publish("default-run", rows, args, f"Medians, and then seeds 0 to {args.rounds - 1}")
    return not met


if __name__ == "__main__":
    sys.exit(main())
