"""The device and precision that a network runs in."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from playfield.learners.core.data_parallel import DataParallel
from playfield.replay.common.errors import InputError

Network = TypeVar("Network", bound=torch.nn.Module)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Device:
    device: torch.device
    precision: str
    parallel: DataParallel = field(default_factory=DataParallel)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        return autocast(self.device.type, self.dtype)

    def generator(self, seed: int) -> torch.Generator:
        """For what should differ between learners, as their first weights must not."""
        return torch.Generator(self.device).manual_seed(seed + 1 + self.parallel.rank)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        return f"CPU, {self.precision}, {torch.get_num_threads()} thread(s)"


def autocast(device: str, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device, dtype, enabled=dtype != torch.float32)


def cast_parameters(network: Network, dtype: torch.dtype) -> Network:
    """Round a network that is not trained. Its buffers hold scales, which must stay exact."""
    for parameter in network.parameters():
        parameter.data = parameter.data.to(dtype)
    return network


def cast_layers(network: torch.nn.Module, dtype: torch.dtype) -> None:
    """Round once, for play, the weights that autocast would round at every step."""
    for module in network.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            module.to(dtype)


def set_up(device: str, precision: str, threads: int) -> Device:
    """Tune this process for `device`, and settle `auto` to the fastest precision it has."""
    torch.set_num_threads(threads)
    _keep_freed_memory()
    if device == "cuda":
        if not torch.cuda.is_available():
            raise InputError("torch cannot use this GPU; install a CUDA build, or use --device cpu")
        fastest = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    else:
        # Without these instructions bf16 is emulated, and slower than fp32.
        fastest = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return Device(torch.device(device), fastest if precision == "auto" else precision)


def set_up_for_play(precision: str, threads: int) -> torch.dtype:
    """A policy runs on a CPU, which need not have the learner's precision."""
    return set_up("cpu", "fp32" if precision == "fp32" else "auto", threads).dtype


def _keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, and each update then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_threshold, 32 << 20)  # the largest that glibc documents
        libc.mallopt(m_trim_threshold, 512 << 20)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the initial weights of a module, and leave torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
