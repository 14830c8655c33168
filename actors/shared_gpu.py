"""An actor infers on a learner's GPU, which it finds by asking that learner.

The learner claims the whole GPU from Ray, and its actors claim none. With fractional claims Ray
could put them on another GPU, or put another run on this one.
"""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from playfield.replay.common.errors import WorkerLostError

GPU_BYTES_PER_ACTOR = 1e9  # CUDA's context and libraries, with a network and its graph
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class GpuAddress:
    """An address lets another process on the same machine use this one's GPU."""

    machine: str
    visible: str | None  # CUDA_VISIBLE_DEVICES, of which the first is meant
    memory: int

    @classmethod
    def of_this_process(cls) -> "GpuAddress":
        """Return the address of the GPU that torch calls `cuda` here."""
        import torch

        memory = torch.cuda.get_device_properties(0).total_memory
        return cls(_machine(), os.environ.get("CUDA_VISIBLE_DEVICES"), memory)


@dataclass(frozen=True)
class SharedGpu:
    """This is an actor's place on a learner's GPU."""

    locate: Callable[[], GpuAddress]  # which waits until that learner has started
    actors: int  # that may share it

    def attach(self) -> str | None:
        """Make it this process's `cuda`, before CUDA is first used. If that fails, return why."""
        import torch

        try:
            address = self.locate()
        except WorkerLostError as error:  # raised from here, it would pass for the actor's own loss
            return str(error)
        if address.machine != _machine():
            return "the learner is on another machine"
        if self.actors * GPU_BYTES_PER_ACTOR > address.memory / 2:
            return f"{self.actors} actors would take over half of the GPU's memory"
        if address.visible is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = address.visible
        try:
            torch.zeros(1, device="cuda")
        except (AssertionError, RuntimeError) as error:  # as on a GPU that admits one process
            return str(error).strip().partition("\n")[0]
        return None


def _machine() -> str:
    """Two machines may have one name, and two containers have one boot."""
    return socket.gethostname() + (_BOOT_ID.read_text() if _BOOT_ID.exists() else "")
