"""Take one turn of `benchmarks.save_pause`, with the code of any checkout, and print what it saw.

It runs as a script, and imports Playfield only from the checkout that it is given. Those without an
`__init__.py`, such as 87a664f, have other names for the same parts. The run is the real command's,
except that its replay is filled at the start, and that it saves once and then ends.
"""

import json
import os
import pickle
import runpy
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

NEVER_MINUTES = 1e6
SETTLE_SECONDS = 2  # after the first update, and after the save


def fill(shards: list[Any], job: dict[str, Any], package: str) -> None:
    """Send the frames over and over. A shard keeps a copy of its own from each message."""
    segment = import_module(f"{package}replay.segment").Segment
    add: Any = "add"
    if package:
        add = import_module("playfield.replay.prioritized.shard").PrioritizedShard.add
    blocks = pickle.loads(Path(job["blocks"]).read_bytes())
    shape = job["steps"], len(blocks)
    types: dict[str, type] = {"action": np.int64, "reward": np.float32}
    types |= dict.fromkeys(("first", "terminated", "last"), np.bool_)
    columns: dict[str, Any] = {name: np.zeros(shape, dtype) for name, dtype in types.items()}
    streams = np.arange(len(blocks)) + 10**6  # which no actor has
    for shard in shards:
        for start in range(0, job["frames"] // len(shards) // len(blocks), job["steps"]):
            shard.call(add, segment(columns, blocks, streams, 0, start, 0)).result()


def watch(job: dict[str, Any], package: str) -> dict[str, Any]:
    """Hook into the driver. Return the record of the workers' calls and of the save."""
    loop = import_module("playfield.cluster.driver.loop" if package else "cluster.driver")
    seen: dict[str, Any] = {"calls": [], "collected": []}
    train = loop.Driver.train
    on_trained = loop.Driver._on_trained
    on_collected = loop.Driver._on_collected
    is_due = loop.Every.__call__
    checkpoint = Path(job["out"], "checkpoints", "000001")
    trained_at: list[float] = []

    def fill_and_train(driver: Any, *args: Any, **kwargs: Any) -> Any:
        fill(driver._workers.shards, job, package)
        return train(driver, *args, **kwargs)

    def note(driver: Any, trained: Any) -> None:
        on_trained(driver, trained)
        now = time.time()
        trained_at.append(now)
        if now > trained_at[0] + SETTLE_SECONDS:
            seen["calls"].append([now, driver._counters.updates])
        if checkpoint.exists():
            seen["ended"] = (checkpoint / "checkpoint.json").stat().st_mtime
            if now > seen["ended"] + SETTLE_SECONDS:
                raise KeyboardInterrupt(signal.SIGINT)  # as a third Ctrl-C does, with no save

    def note_collected(driver: Any, collected: Any) -> None:
        on_collected(driver, collected)
        seen["collected"].append(time.time())

    def is_due_once(every: Any, seconds: float) -> bool:
        if every._period != 60 * NEVER_MINUTES:
            return bool(is_due(every, seconds))
        calls = seen["calls"]
        if "began" in seen or not calls or calls[-1][0] - calls[0][0] < job["seconds"]:
            return False
        seen["began"] = time.time()
        return True

    loop.Driver.train = fill_and_train
    loop.Driver._on_trained = note
    loop.Driver._on_collected = note_collected
    loop.Every.__call__ = is_due_once
    return seen


def main() -> None:
    """Read the job from the command line."""
    job = json.loads(sys.argv[1])
    root = Path(job["root"])
    package = "playfield." if (root / "__init__.py").exists() else ""
    flags = ["--algo=rainbow", "--address=local", "--device=cpu", "--warmup-steps=1000"]
    flags += [f"--env={job['env']}", f"--capacity={job['frames']}", f"--out={job['out']}"]
    flags += ["--eval-episodes=0", f"--save-every-minutes={NEVER_MINUTES}"]
    sys.argv[1:] = flags
    os.environ.pop("PYTHONPATH", None)  # the workers must have this checkout's code too
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "playfield").symlink_to(root)
        sys.path.insert(0, folder if package else str(root))
        seen = watch(job, package)
        with suppress(SystemExit):
            runpy.run_path(str(root / "launch.py"), run_name="__main__")
    if "ended" not in seen:
        sys.exit("the run ended before it had saved")
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
