"""On a CPU, a tape becomes a library. Another process compiles it, once for each machine."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

import torch

from ..build import BuildError, cache_folder
from .recording import Program, Recording

_HERE = Path(__file__).resolve().parent
_MOST_LIBRARIES = 200  # of a few MB each


class Compilation:
    """This finds a tape's library in the cache, or has it compiled."""

    def __init__(self, recording: Recording) -> None:
        self._tape = recording.tape
        self._threads = torch.get_num_threads()
        sources = [(_HERE / name).read_text() for name in ("compiler.py", "rewrites.py")]
        key = repr((recording.digest, self._threads, torch.__version__, _processor(), sources))
        name = hashlib.sha256(key.encode()).hexdigest()[:24]
        self._library = cache_folder() / "graphs" / f"{name}.so"
        self._process: subprocess.Popen[bytes] | None = None

    def program(self, may_start: bool, wait: bool) -> Program | None:
        """Return the compiled tape if it is there. Else start on it, if nobody has."""
        while not self._library.exists():
            if self._process is None and may_start:
                self._start()
            if self._process and self._process.poll() is not None and not self._library.exists():
                self._log.seek(0)
                last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise BuildError(
                    f"compiling it failed with code {self._process.returncode}. {last}"
                )
            if not wait:
                return None
            time.sleep(0.1)
        with suppress(OSError):  # the cache may be read-only
            self._library.touch()
        # The public loader would import the whole compiler, which takes seconds.
        runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(self._library), 1)
        return runner.run

    def _start(self) -> None:
        cache = self._library.parent
        cache.mkdir(parents=True, exist_ok=True)
        with self._library.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which the compiler inherits
            except BlockingIOError:
                return
            _prune(cache)
            folder = Path(tempfile.mkdtemp(prefix="playfield-compiler-"))
            with (folder / "tape").open("wb") as file:
                self._tape.save(file)
            # This package need not be installed, nor its folder have its name.
            names = __name__.split(".")
            (folder / names[0]).symlink_to(_HERE.parents[len(names) - 3])
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    f"{__package__}.compiler",
                    self._library,
                    str(self._threads),
                ],
                cwd=folder,
                env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TMPDIR": str(folder)},
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[lock.fileno()],
                process_group=0,
            )
        weakref.finalize(self, _end, self._process, folder)


def _end(process: subprocess.Popen[bytes], folder: Path) -> None:
    if process.poll() is None:
        os.killpg(process.pid, 9)
    process.communicate()
    shutil.rmtree(folder, ignore_errors=True)


def _processor() -> list[str]:
    """Return the instructions that this machine has, since a cache may be shared."""
    return re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())[:1]


def _prune(cache: Path) -> None:
    with suppress(OSError):  # another process is pruning too
        libraries = sorted(cache.glob("*.so"), key=os.path.getmtime)
        for library in libraries[:-_MOST_LIBRARIES]:
            library.unlink()
            library.with_suffix(".lock").unlink(missing_ok=True)
