"""Measure what the default command costs besides its work: the wait to start, and CPU time.

The CPU time is that of every process that the command starts, Ray's own included. With
`--seconds 0`, only the start is timed.
"""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from playfield.benchmarks.common import ROOT, Watched, machine, new_folder, verdict
from playfield.benchmarks.tables import add_against, against, publish, timing_parser
from playfield.cluster.run.folder import RunFolder

MAX_START_SECONDS = 12
MAX_PERCENT = 15
MAX_START_SHARE = 0.6  # of the time that commit 87a664f takes


def start(root: Path, *flags: str) -> Watched:
    """Start a checkout's default Rainbow run, with no evaluations."""
    run = RunFolder(new_folder("overhead"))
    return Watched(run, "--algo=rainbow", "--eval-episodes=0", "--out", run.path, *flags, root=root)


def seconds_to_start(root: Path) -> float:
    """Return the time until the driver has logged its first segment, of 512 steps."""
    began = time.monotonic()
    watched = start(root, "--steps=2000", "--log-every-seconds=0.01")
    while not watched.steps() and watched.driver.poll() is None:
        time.sleep(0.05)
    seconds = time.monotonic() - began
    watched.finish()
    return seconds


def cpu_seconds(root: psutil.Process) -> float:
    """Return the CPU time of a process and of all that it has started."""
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # its own, and its ended children's
    return total


def percent_outside(root: Path, seconds: int) -> float:
    """Return the percentage of CPU time outside the emulator, inference and learning. It is taken
    between two lines of metrics, after the warm-up."""
    watched = start(root, f"--minutes={(seconds + 25) / 60}")
    marks: dict[int, float] = {}  # the CPU time when there were this many lines
    while watched.driver.poll() is None and len(marks) <= seconds // 10:
        time.sleep(0.1)
        rows = list(watched.run.metrics())
        if len(rows) > 1 and len(rows) not in marks:
            marks[len(rows)] = cpu_seconds(watched.driver)
    watched.finish()
    first, last = min(marks), max(marks)
    spans = zip(rows[first - 1 :], rows[first:last], strict=False)
    essential = sum(b["essential_cores"] * (b["seconds"] - a["seconds"]) for a, b in spans)
    return float(100 * (1 - essential / (marks[last] - marks[first])))


def main() -> int:
    """Print the table of costs, and return 1 if a target is missed."""
    parser = timing_parser(__doc__, 30)
    add_against(parser)
    args = parser.parse_args()
    print(machine())
    roots = [ROOT, *filter(None, [args.against])]

    def medians(measure: Callable[[Path], float]) -> list[float]:
        rounds = [[measure(root) for root in roots] for _ in range(args.rounds)]
        return list(map(median, zip(*rounds, strict=True)))

    seconds, *others = medians(seconds_to_start)
    met = [verdict("Seconds to the first steps", seconds, MAX_START_SECONDS, at_most=True)]
    cell = against(f"{seconds:.1f}", f"{MAX_START_SECONDS}", met[-1])
    rows = [
        ["The default command", "This checkout", *("The other" for _ in others)],
        ["Seconds to its first steps", cell, *(f"{other:.1f}" for other in others)],
    ]
    for other in others:
        share = seconds / other
        met.append(verdict("Share of the other's time", share, MAX_START_SHARE, at_most=True))
        cell = against(f"{share:.0%}", f"{MAX_START_SHARE:.0%}", met[-1])
        rows.append(["That time, as a share of the other's", cell, ""])
    if args.seconds:
        percent, *others = medians(lambda root: percent_outside(root, args.seconds))
        what = "CPU time outside emulator, inference and learning"
        met.append(verdict(f"Percent of {what}", percent, MAX_PERCENT, at_most=True))
        cell = against(f"{percent:.1f}%", f"{MAX_PERCENT}%", met[-1])
        rows.append([what, cell, *(f"{other:.1f}%" for other in others)])
    publish("overhead", rows, args, "" if args.seconds else f"Medians of {args.rounds} turns")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
