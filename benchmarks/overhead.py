"""Measure what the default command costs besides its work: the wait to start, and CPU time.

The CPU time is that of every process that the command starts, Ray's own included.
"""

import sys
import time
from contextlib import suppress
from statistics import median

import psutil

from playfield.benchmarks.common import Watched, machine, new_folder, verdict
from playfield.benchmarks.tables import against, publish, timing_parser
from playfield.cluster.run.folder import RunFolder

MAX_START_SECONDS = 12
MAX_PERCENT = 15


def start(*flags: str) -> Watched:
    """Start the default Rainbow run, with no evaluations."""
    run = RunFolder(new_folder("overhead"))
    return Watched(run, "--algo=rainbow", "--eval-episodes=0", "--out", run.path, *flags)


def seconds_to_start() -> float:
    """Return the time until the driver has logged its first segment, of 512 steps."""
    began = time.monotonic()
    watched = start("--steps=2000", "--log-every-seconds=0.01")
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


def percent_outside(seconds: int) -> float:
    """Return the percentage of CPU time outside the emulator, inference and learning. It is taken
    between two lines of metrics, after the warm-up."""
    watched = start(f"--minutes={(seconds + 25) / 60}")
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
    args = timing_parser(__doc__, 30).parse_args()
    print(machine())
    turns = [(seconds_to_start(), percent_outside(args.seconds)) for _ in range(args.rounds)]
    seconds, percent = map(median, zip(*turns, strict=True))
    soon = verdict("Seconds to the first steps", seconds, MAX_START_SECONDS, at_most=True)
    lean = verdict("Percent of CPU time outside the work", percent, MAX_PERCENT, at_most=True)
    rows = [
        ("The default command", "Measured"),
        ("Seconds to its first steps", against(f"{seconds:.1f}", f"{MAX_START_SECONDS}", soon)),
        (
            "CPU time outside emulator, inference and learning",
            against(f"{percent:.1f}%", f"{MAX_PERCENT}%", lean),
        ),
    ]
    publish("overhead", rows, args)
    return not (soon and lean)


if __name__ == "__main__":
    sys.exit(main())
