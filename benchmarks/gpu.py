"""Check and time all that uses a GPU, within nine minutes. docs/gpu.md describes the parts.

This file needs only Python's own modules, so it also starts on a host where nothing is installed.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CPU_SLOWDOWN = 4  # a rehearsal's limits are this much longer


class Part(NamedTuple):
    """A part is a function in `gpu_parts`, which runs in a process of its own."""

    function: str
    seconds: int  # at most
    is_timed: bool = False  # and so runs with nothing beside it


# The first part runs alone, the other checks side by side, and then the timings in this order.
PARTS = {
    "machine": Part("machine.describe", 60),
    "resume": Part("runs.resume", 120),
    "offline": Part("runs.offline", 120),
    "rounds": Part("runs.rounds", 120),
    "wkv": Part("wkv.check", 120),
    "nccl": Part("learners.check_collectives", 120),
    **{
        algo: Part("learners.check", 120)
        for algo in ("dt-rwkv", "curiosity", "styles", "rainbow", "a2c")
    },
    "rainbow-speed": Part("runs.rainbow_speed", 90, is_timed=True),
    "baseline": Part("runs.baseline", 100, is_timed=True),
    "btr-speed": Part("runs.btr_speed", 90, is_timed=True),
    "update-speed": Part("learners.time_updates", 100, is_timed=True),
    "a2c-speed": Part("runs.a2c_speed", 100, is_timed=True),
    "pong": Part("runs.pong", 100, is_timed=True),
    "wkv-speed": Part("wkv.time", 60, is_timed=True),
    "btr-score": Part("runs.btr_score", 520, is_timed=True),  # which runs only if it is named
}


class Suite:
    """A suite runs parts until its time is up, and keeps what they report in a folder."""

    def __init__(self, flags: argparse.Namespace, scratch: Path) -> None:
        self._flags = flags
        self._scratch = scratch
        self._slowdown = CPU_SLOWDOWN if flags.device == "cpu" else 1
        self._deadline = time.monotonic() + 60 * flags.minutes * self._slowdown - 5
        self._results = flags.out / "results.jsonl"
        self._log = flags.out / "log.txt"
        self._running: set[int] = set()
        self._site = scratch / "site"
        self._site.mkdir()
        (self._site / "playfield").symlink_to(ROOT)
        flags.out.mkdir(parents=True, exist_ok=True)
        for file in (self._results, self._log, flags.out / "runs.jsonl"):
            file.write_text("")

    def install(self, wheels: Path) -> None:
        """Install these wheels for the parts only."""
        options = "--quiet", "--no-index", "--no-deps", "--no-cache-dir", "--no-compile"
        pip = [sys.executable, "-m", "pip", "install", *options, f"--target={self._site}"]
        subprocess.run([*pip, *wheels.glob("*.whl")], check=True)

    def run(self, name: str) -> None:
        """Run one part, and record how it ended."""
        started = time.monotonic()
        seconds = min(PARTS[name].seconds * self._slowdown, self._deadline - started)
        ending = self._run_process(name, seconds) if seconds > 2 else "had no time left"
        row = {"part": name, "ending": ending, "seconds": round(time.monotonic() - started)}
        with self._results.open("a") as file:
            file.write(f"{json.dumps(row)}\n")
        print(f"{name} {ending} after {row['seconds']} s", flush=True)

    def stop(self) -> None:
        """End the parts that run, and start no more."""
        self._deadline = 0
        for group in list(self._running):
            _kill(group)

    def rows(self) -> list[dict[str, Any]]:
        """Return all that has been recorded."""
        return [json.loads(line) for line in self._results.read_text().splitlines()]

    def _run_process(self, name: str, seconds: float) -> str:
        flags = self._flags
        folder = self._scratch / name
        folder.mkdir()
        job = {"part": name, "device": flags.device, "out": flags.out, "baseline": flags.baseline}
        program = [sys.executable, "-P", "-u", "-m", "playfield.benchmarks.gpu_parts"]
        command = [*program, PARTS[name].function, str(seconds), json.dumps(job, default=str)]
        path = os.pathsep.join(filter(None, [str(self._site), os.environ.get("PYTHONPATH")]))
        with self._log.open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._running.add(process.pid)
        try:
            return "crashed" if process.wait(seconds) else "finished"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            _kill(process.pid)
            self._running.discard(process.pid)
            process.wait()
            shutil.rmtree(folder, ignore_errors=True)


def _kill(group: int) -> None:
    """End a part and the commands that it started. A run's own Ray then ends by itself."""
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def has_failed(row: dict[str, Any]) -> bool:
    """Tell whether a row is a missed target, an error, or a part that did not finish."""
    return row.get("met") is False or row.get("ending", "finished") != "finished"


def table(rows: list[dict[str, Any]]) -> str:
    """Return a line for each part, with its timings and whatever failed below it."""
    lines = []
    for name in PARTS:
        own = [row for row in rows if row["part"] == name]
        for end in (row for row in own if "ending" in row):
            judged = [row["met"] for row in own if row.get("met") is not None]
            met = f"{sum(judged)} of {len(judged)} met" if judged else "nothing judged"
            lines.append(f"{name:14}{end['seconds']:4} s  {end['ending']}, {met}")
            shown = (row for row in own if row.get("is_shown") or row.get("met") is False)
            lines += [f"    {row['text']}" for row in shown]
    failures = sum(map(has_failed, rows))
    return "\n".join([*lines, f"{failures} failure(s)" if failures else "No failures"])


def _read_flags() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} [all]")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, at small sizes")
    add("--out", type=path, default="runs/benchmarks/gpu", help="the folder for the results")
    add("--wheels", type=path, metavar="FOLDER", help="what `make gpu-wheels` has gathered")
    add("--baseline", type=path, metavar="FOLDER", help="another checkout, to time beside this")
    add("--minutes", type=float, default=9, help="the limit for all parts together [9]")
    flags = parser.parse_args()
    if unknown := [name for name in flags.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if flags.wheels and not any(flags.wheels.glob("*.whl")):
        parser.error(f"{flags.wheels} holds no wheels; `make gpu-wheels` gathers them")
    if flags.baseline and not (flags.baseline / "launch.py").exists():
        parser.error(f"{flags.baseline} is not a checkout of Playfield")
    if "baseline" in flags.parts and not flags.baseline:
        parser.error("the part `baseline` needs --baseline")
    left_out = {"btr-score"} if flags.baseline else {"btr-score", "baseline"}
    wanted = flags.parts or PARTS.keys() - left_out
    flags.parts = [name for name in PARTS if name in ("machine", *wanted)]
    return flags


def main() -> int:
    """Run the parts, print the table, and return 1 if anything failed."""
    flags = _read_flags()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    side_by_side = max(1, 2 * len(os.sched_getaffinity(0)) // 3)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        suite = Suite(flags, Path(scratch))
        if flags.wheels:
            suite.install(flags.wheels)
        with ThreadPoolExecutor(side_by_side) as pool:
            try:
                first, *others = flags.parts
                pool.submit(suite.run, first).result()
                if not any(map(has_failed, suite.rows())):  # or there is no GPU to use
                    list(pool.map(suite.run, [n for n in others if not PARTS[n].is_timed]))
                    for name in (each for each in others if PARTS[each].is_timed):
                        pool.submit(suite.run, name).result()
            except KeyboardInterrupt:
                suite.stop()
    rows = suite.rows()
    (flags.out / "table.txt").write_text(f"{table(rows)}\n")
    print(f"\n{table(rows)}\nEvery figure, and the log, are in {flags.out}")
    return any(map(has_failed, rows))


if __name__ == "__main__":
    sys.exit(main())
