"""Compile a shared library for this machine, once, into a cache that many machines may share."""

import hashlib
import os
import platform
import shlex
import shutil
import site
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).resolve().parent / "csrc"
_ABANDONED_SECONDS = 24 * 3600  # far above any build, and any difference between nodes' clocks


class BuildError(RuntimeError):
    """A kernel could not be built or loaded. The message says what to fix."""


class Compiler(NamedTuple):
    """A compiler is a command, with all else that its output depends on."""

    command: tuple[str, ...]  # with its flags
    identity: str  # all else that decides the output: versions, and what `native` stands for


def cpu_compiler() -> Compiler:
    """Return the C++ compiler, set up for this machine's processor."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(
            f"there is no C++ compiler `{command[0]}`; install g++, or name one in CXX"
        )
    if platform.machine() == "x86_64":
        command += ["-march=native", "-mprefer-vector-width=512"]
    else:
        command += ["-mcpu=native"]
    # The last two let selects vectorise. Unlike -ffast-math, they change no result.
    command += ["-std=c++17", "-O3", "-fopenmp", "-fno-trapping-math", "-fno-math-errno"]
    macros = _run([*command, "-E", "-dM", "-x", "c++", os.devnull])
    identity = _run([*command, "--version"]) + _sorted_lines(macros)
    return Compiler((*command, "-shared", "-fPIC"), identity)


def cuda_compiler(capability: tuple[int, int]) -> Compiler:
    """Return nvcc, set up for a GPU of this compute capability."""
    nvcc = find_nvcc()
    if not nvcc:
        raise BuildError(
            "there is no nvcc; install Playfield's `nvcc` extra if torch is built for CUDA 13, or "
            "install the CUDA toolkit, and name its folder in CUDA_HOME"
        )
    major, minor = capability
    arch = f"{major}{minor}"
    flags = ("-std=c++17", "-O3", f"-gencode=arch=compute_{arch},code=sm_{arch}")
    # The macros of a CUDA source give the version of the host compiler that nvcc picks.
    macros = _run([nvcc, *flags, "-E", "-Xcompiler", "-dM", "-x", "c++", os.devnull])
    identity = _run([nvcc, "--version"]) + _sorted_lines(macros)
    libraries = Path(nvcc).parent.parent / "lib"  # the wheels' nvcc looks only in lib64
    linking = [f"-L{libraries}"] if (libraries / "libcudart_static.a").exists() else []
    return Compiler((nvcc, *flags, *linking, "-shared", "-Xcompiler", "-fPIC"), identity)


def find_nvcc() -> str | None:
    """Return the nvcc of CUDA_HOME. Without that, NVIDIA's wheel comes before the system's, since
    it was installed to match torch, and so the driver."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=f"{home}/bin")
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    wheels = [str(each) for place in sites for each in Path(place).glob("nvidia/cu[0-9]*/bin")]
    folders = [*wheels, os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def cache_folder() -> Path:
    """Return the folder that holds the built libraries."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not os.path.isabs(home):  # a user with no home, for one
        raise BuildError(f"there is no folder {home}; set XDG_CACHE_HOME to an absolute path")
    return Path(home, "playfield", "kernels")


def build(compiler: Compiler, source: Path, flags: Sequence[str] = ()) -> Path:
    """Return the library made from `source`, which may include the headers in `SOURCES`.

    There is no lock for a killed builder to leave. Each builds in a folder of its own, and renames
    it. Only the first rename succeeds, so a library that some node has loaded is never replaced.
    """
    texts = [file.read_bytes() for file in (source, *sorted(SOURCES.glob("*.h")))]
    key = repr((texts, compiler, tuple(flags), platform.machine(), platform.libc_ver()))
    folder = cache_folder() / f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:20]}"
    library = folder / "library.so"
    try:
        if library.exists():
            return library
        folder.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder.parent)
        with tempfile.TemporaryDirectory(prefix=".building-", dir=folder.parent) as private:
            output = Path(private, "done", library.name)
            output.parent.mkdir()
            _run([*compiler.command, *flags, f"-I{SOURCES}", str(source), "-o", str(output)])
            with output.open("rb") as file:
                os.fsync(file.fileno())
            try:
                output.parent.rename(folder)
            except OSError:
                if not os.listdir(folder):  # unlike a lookup, a listing refreshes NFS's cache
                    raise
    except OSError as error:
        raise BuildError(f"{error}; set XDG_CACHE_HOME to a folder that can be written") from error
    return library


def _remove_abandoned(cache: Path) -> None:
    for folder in cache.glob(".building-*"):
        with suppress(OSError):  # its builder has just finished, or another is removing it
            if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)


def _sorted_lines(text: str) -> str:
    return "".join(sorted(text.splitlines(keepends=True)))


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the compiler does not start: {error}") from error
    if done.returncode:
        raise BuildError(f"`{shlex.join(command)}` failed:\n{done.stderr.strip()[-2000:]}")
    return done.stdout
