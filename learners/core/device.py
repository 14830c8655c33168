"""A network runs on a device, in a precision, perhaps beside those of other learners."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.core.nvidia import find_driver, mismatch
from playfield.learners.nets.precision import autocast
from playfield.replay.common.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class LearnerContext:
    """The context is what the runtime tells a learner."""

    spec: EnvSpec
    seed: int  # the same for all learners of a run
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    precision: str = "fp32"
    parallel: DataParallel = field(default_factory=DataParallel)
    prepared: Any = None  # from the algorithm's `prepare`

    @property
    def dtype(self) -> torch.dtype:
        """Return the type of number that the forward passes use."""
        return DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        """Return the context in which to call the network."""
        return autocast(self.device, self.dtype)

    def generator(self) -> torch.Generator:
        """Return a seeded generator on the device, which differs from every other learner's."""
        return torch.Generator(self.device).manual_seed(self.seed + 1 + self.parallel.rank)

    def describe(self) -> str:
        """Return the device and the precision, as words."""
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        return f"CPU, {self.precision}, {torch.get_num_threads()} thread(s)"


def set_up(device: str, precision: str, threads: int) -> str:
    """Tune this process for `device`. Return the precision, of which `auto` is the fastest."""
    torch.set_num_threads(threads)
    _keep_freed_memory()
    if device == "cuda":
        if problem := gpu_problem():
            raise InputError(f"torch cannot use this GPU: {problem}; --device cpu runs without it")
        fastest = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    else:
        # Without these instructions bf16 is emulated, and slower than fp32.
        fastest = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return fastest if precision == "auto" else precision


def gpu_problem() -> str | None:
    """Return why torch cannot use this machine's GPU, and what to do, or None if it can."""
    is_available = torch.cuda.is_available()
    driver = find_driver()
    if is_available and not (driver and torch.version.cuda):  # torch calls AMD's GPUs cuda too
        return None
    # torch counts a GPU as available even if it has no kernels for it.
    problem = mismatch(torch.version.cuda, driver)
    return problem or (None if is_available else "CUDA does not start; check `nvidia-smi`")


def _keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, and each update then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold = -1
        m_mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_threshold, 32 << 20)  # the largest that glibc documents
        libc.mallopt(m_trim_threshold, 512 << 20)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the initial weights of a module, and leave torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
