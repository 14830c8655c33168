"""What the benchmarks share: running the real command, and reporting against a target."""

import os
import platform
import subprocess
import sys
from datetime import datetime
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def launch(*args: object) -> str:
    """Run launch.py as a user would, and return what it printed."""
    command = [sys.executable, str(ROOT / "launch.py"), *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def new_folder(name: str) -> Path:
    return Path("runs", "benchmarks", f"{name}-{datetime.now():%Y%m%d-%H%M%S}")


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def verdict(what: str, value: float, target: float, at_most: bool = False) -> bool:
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(f"{what}: {value:,.1f}; target {bound} {target:g}: {'met' if met else 'MISSED'}")
    return met
