"""What the benchmarks share: running the real command, and reporting against a target."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from cluster.run_folder import RunFolder

ROOT = Path(__file__).resolve().parent.parent
# Playfield's learner tunes glibc like this, so the peers get the same.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(512 << 20)}


def launch(*args: object) -> str:
    """Run launch.py as a user would, and return what it printed."""
    command = [sys.executable, str(ROOT / "launch.py"), *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def trained(path: Path, *flags: object) -> dict[str, Any]:
    """The summary of this run, which is trained unless it is there already."""
    if not RunFolder(path).finished():
        launch("--out", path, "--eval-episodes=0", *flags)
    return RunFolder(path).summary()


def steady_progress(*flags: str, seconds: int, settle_seconds: int = 5) -> list[float]:
    """Train on the CPU. Returns the steps, updates and seconds from one segment's arrival to
    another's, once the actors' head start is used up."""
    run, end = RunFolder(new_folder("speed")), settle_seconds + seconds
    quiet = ("--device=cpu", "--eval-episodes=0", "--log-every-seconds=0.1")
    launch(*flags, *quiet, f"--minutes={end / 60}", "--out", run.path)
    window = (row for row in run.metrics() if settle_seconds < row["seconds"] < end)
    first, *_, last = (row for row in window if "actor_busy" in row)
    return [last[key] - first[key] for key in ("env_steps", "updates", "seconds")]


def peer(module: str, arrangement: str, seconds: int) -> dict[str, float]:
    """Time another library in a process of its own, and return the JSON that it printed last."""
    with tempfile.TemporaryDirectory() as home:
        # Keeps its Ray on loopback and away from cloud metadata addresses, as ours is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        private["RAY_USAGE_STATS_ENABLED"] = "0"
        command = [sys.executable, "-m", f"benchmarks.{module}", f"--seconds={seconds}"]
        done = subprocess.run(
            command + arrangement.split(),
            cwd=ROOT,
            env=os.environ | private | ALLOCATOR,
            capture_output=True,
            text=True,
            timeout=seconds + 300,
        )
    if done.returncode:
        sys.exit(f"{module} failed with {arrangement}:\n{done.stderr}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def new_folder(name: str) -> Path:
    return Path("runs", "benchmarks", f"{name}-{datetime.now():%Y%m%d-%H%M%S}")


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def verdict(what: str, value: float, target: float, at_most: bool = False) -> bool:
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(
        f"{what}: {value:,.2f}; target {bound} {target:g}: {'met' if met else 'MISSED'}", flush=True
    )
    return met
