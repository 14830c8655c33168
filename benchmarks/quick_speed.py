"""Time Rainbow's `quick` preset beside another checkout, on a sparse game and on a busy one.

About 9 minutes on two cores.
"""

import sys
from pathlib import Path
from statistics import median

from playfield.benchmarks.common import ROOT, compile_graphs, machine, steady_progress, verdict
from playfield.benchmarks.tables import add_against, against, publish, timing_parser

GAMES = ("Pong", "BattleZone")
TARGET = 1.5  # over commit 87a664f


def speed(root: Path, flags: list[str], seconds: int) -> float:
    """Return a checkout's steps per second, after the warm-up."""
    steps, _, elapsed = steady_progress(*flags, seconds=seconds, settle_seconds=8, root=root)
    print(f"{root} {flags[-1]}: {steps / elapsed:,.0f} steps/s", flush=True)
    return steps / elapsed


def main() -> int:
    """Print the table of speeds, and return 1 if a target is missed."""
    parser = timing_parser(__doc__, 20)
    add_against(parser)
    args = parser.parse_args()
    if args.against is None:
        parser.error("name the other checkout with --against")
    print(machine())
    rows = [("Steps/s", "This checkout", "The other", "Ratio")]
    met = []
    for game in GAMES:
        flags = ["--algo=rainbow", f"--env={game}NoFrameskip-v4"]
        compile_graphs(*flags, steps=9000)
        turns = [
            [speed(root, flags, args.seconds) for root in (ROOT, args.against)]
            for _ in range(args.rounds)
        ]
        ours, theirs = map(median, zip(*turns, strict=True))
        met.append(verdict(f"{game}, over the other", ours / theirs, TARGET))
        cell = against(f"{ours / theirs:.2f}×", f"{TARGET}×", met[-1])
        rows.append((game, f"{ours:,.0f}", f"{theirs:,.0f}", cell))
    publish("quick-speed", rows, args)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
