"""The benchmarks share these ways to run the real command, and to report against a target."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from playfield.cluster.run.folder import RunFolder, stamped
from playfield.learners.core.registry import ALGORITHMS

ROOT = Path(__file__).resolve().parent.parent
# Playfield's learner tunes glibc like this, so the peers get the same.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(512 << 20)}


def _command(args: Iterable[object], root: Path = ROOT) -> list[str]:
    return [sys.executable, str(root / "launch.py"), *map(str, args)]


def launch(*args: object, root: Path = ROOT) -> str:
    """Run launch.py as a user would, and return what it printed."""
    command = _command(args, root)
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Watched:
    """This runs a command, and remembers every process that it has been seen to start."""

    def __init__(self, run: RunFolder, *args: object, root: Path = ROOT) -> None:
        self.run = run
        self._shared = set(Path("/dev/shm").iterdir())
        self.driver = psutil.Popen(_command(args, root), stdout=subprocess.DEVNULL)
        self._seen: set[psutil.Process] = set()

    def running(self, pause: float) -> bool:
        """Wait `pause` seconds, note any new processes, and tell whether the command still runs."""
        time.sleep(pause)
        with suppress(psutil.Error):
            self._seen.update(self.driver.children(recursive=True))
        return self.driver.poll() is None

    def kill(self, role: str) -> bool:
        """Kill one of the command's workers with this role, and tell whether there was one."""
        for process in self._seen:
            with suppress(psutil.Error):
                if process.is_running() and f"ray::{role}" in " ".join(process.cmdline()).lower():
                    process.kill()
                    return True
        return False

    def steps(self) -> int:
        """Return the environment steps that the run last logged."""
        rows = list(self.run.metrics())
        return int(rows[-1]["env_steps"]) if rows else 0

    def finish(self) -> None:
        """Wait for the command, and exit if it failed."""
        if self.driver.wait():
            sys.exit(f"{self.run.path} failed")

    def leftovers(self) -> int:
        """Count the processes and shared-memory files that outlasted the command."""
        _, alive = psutil.wait_procs(list(self._seen), timeout=15)
        alive = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
        return len(alive) + len(set(Path("/dev/shm").iterdir()) - self._shared)


def finished_run(path: Path, *flags: object, root: Path = ROOT) -> RunFolder:
    """Return this run, after training or resuming it as far as it still needs."""
    run = RunFolder(path)
    if run.finished():
        return run
    if run.config_file.exists():
        launch("resume", path, root=root)
    else:
        launch("--out", path, *flags, root=root)
    return run


def trained(path: Path, *flags: object, root: Path = ROOT) -> dict[str, Any]:
    """Return the summary of a `finished_run` that has no evaluations."""
    return finished_run(path, "--eval-episodes=0", *flags, root=root).summary()


def quick_budget(algo: str, minutes: float) -> tuple[str, str]:
    """Return flags for the preset's steps, or for this time limit if it comes first. Six seconds
    are left for the last calls."""
    return f"--steps={ALGORITHMS[algo].presets['quick']['steps']}", f"--minutes={minutes - 0.1}"


def compile_graphs(*flags: str, steps: int) -> None:
    """Put this recipe's graphs into the cache, as the first minute of any long run does."""
    quiet = ("--device=cpu", "--eval-episodes=0", "--capture=always")
    launch(*flags, *quiet, f"--steps={steps}", "--out", new_folder("compiling"))


def steady_progress(
    *flags: str, seconds: int, settle_seconds: int = 5, root: Path = ROOT
) -> list[float]:
    """Train on the CPU. Return the steps, updates and seconds from one segment's arrival to
    another's, once the actors' head start is used up."""
    run = RunFolder(new_folder("speed"))
    end = settle_seconds + seconds
    quiet = ("--device=cpu", "--eval-episodes=0", "--log-every-seconds=0.1")
    launch(*flags, *quiet, f"--minutes={end / 60}", "--out", run.path, root=root)
    window = (row for row in run.metrics() if settle_seconds < row["seconds"] < end)
    first, *_, last = (row for row in window if "actor_busy" in row)
    return [last[key] - first[key] for key in ("env_steps", "updates", "seconds")]


def peer(
    module: str, arrangement: str, seconds: int, venv: str = "peers", task: Iterable[str] = ()
) -> dict[str, float]:
    """Time another library, in the environment that benchmarks/peers/VENV.txt describes."""
    subprocess.run(["make", "--silent", f".venv-{venv}/.installed"], cwd=ROOT, check=True)
    python = f".venv-{venv}/bin/python"
    flags = [f"--seconds={seconds}", *arrangement.split(), *task]
    return apart(python, f"peers.{module}", flags, seconds + 300)


def apart(python: str, module: str, flags: list[str], timeout: float) -> dict[str, float]:
    """Run a module of benchmarks/ in a process of its own. Return the JSON that it prints last."""
    with tempfile.TemporaryDirectory() as home:
        # Keeps its Ray on loopback and away from cloud metadata addresses, as ours is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        private["RAY_USAGE_STATS_ENABLED"] = "0"
        done = subprocess.run(
            [python, "-m", f"benchmarks.{module}", *flags],
            cwd=ROOT,
            env=os.environ | private | ALLOCATOR,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    if done.returncode:
        sys.exit(f"{module} failed with {' '.join(flags)}:\n{done.stderr}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def new_folder(name: str) -> Path:
    """Return a path for a benchmark's runs, with the time in its name."""
    return Path("runs", "benchmarks", stamped(name))


def machine() -> str:
    """Return this machine's CPU, as words."""
    cpu = dict(re.findall(r"(?m)^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    name = cpu.get("model name", platform.machine())
    bf16 = "with" if "avx512_bf16" in cpu.get("flags", "") else "no"
    return f"{os.cpu_count()} cores of {name} (family {cpu.get('cpu family', '?')}, {bf16} bf16)"


def verdict(what: str, value: float, target: float, at_most: bool = False) -> bool:
    """Print a figure beside its target, and tell whether it meets it."""
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(
        f"{what}: {value:,.2f}; target {bound} {target:g}: {'met' if met else 'MISSED'}", flush=True
    )
    return met
