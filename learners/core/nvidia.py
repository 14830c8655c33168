"""NVIDIA's driver says here which builds of torch this machine can run.

`make setup` uses this module before any package is installed, so it needs only Python's own.
"""

import ctypes
from typing import NamedTuple

LEAST_DRIVER = {12: 525, 13: 580}  # by the major version of CUDA
_CAPABILITY_ATTRIBUTES = 75, 76  # cuda.h's numbers for the major and the minor part
_TURING = (7, 5)  # the oldest GPUs that CUDA 13 runs on
_BLACKWELL = (10, 0)  # the first that torch's builds for CUDA 12 leave out


class Driver(NamedTuple):
    """A driver runs programs that were built for its `cuda` version, or for an older one."""

    cuda: int  # the major version, which is all that has to match
    capability: tuple[int, int] | None  # of the oldest GPU, if the driver shows any

    @property
    def suitable_cuda(self) -> int:
        """Return the version of CUDA whose torch suits best. The driver may be too old for it."""
        capability = self.capability or _TURING
        return 12 if capability < _TURING or (self.cuda < 13 and capability < _BLACKWELL) else 13


def find_driver() -> Driver | None:
    """Return this machine's driver, or None if it has none."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int(0)  # which stays so if the call fails
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    library.cuInit(0)
    capabilities = []
    for index in range(ask("cuDeviceGetCount")):
        gpu = ask("cuDeviceGet", index)
        major, minor = (ask("cuDeviceGetAttribute", each, gpu) for each in _CAPABILITY_ATTRIBUTES)
        capabilities.append((major, minor))
    cuda = ask("cuDriverGetVersion") // 1000
    return Driver(cuda, min(capabilities, default=None)) if cuda else None


def mismatch(torch_cuda: str | None, driver: Driver | None) -> str | None:
    """Return why a torch that was built for this version of CUDA cannot use the machine's GPUs,
    and what to do, or None if nothing speaks against it."""
    reinstall = "delete .venv and run `make setup`, which picks a torch for this machine"
    if driver is None:
        return "NVIDIA's driver is not installed, or its libcuda.so.1 is not on the library path"
    if torch_cuda is None:
        return f"this torch was built without CUDA; {reinstall}"
    needed = int(torch_cuda.partition(".")[0])
    if needed > driver.cuda:
        version = (
            f"driver {LEAST_DRIVER[needed]} or later" if needed in LEAST_DRIVER else "a newer one"
        )
        other_way = f", or {reinstall}" if driver.suitable_cuda <= driver.cuda else ""
        return (
            f"NVIDIA's driver is too old: it runs CUDA {driver.cuda}, and this torch was built for "
            f"CUDA {needed}; install {version}{other_way}"
        )
    if driver.capability is None:
        return "NVIDIA's driver shows no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    if needed >= 13 and driver.capability < _TURING:
        return f"this torch was built for CUDA {needed}, which has dropped this GPU; {reinstall}"
    return None
