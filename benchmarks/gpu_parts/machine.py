"""The first part says what the figures were measured on, and stops the rest if there is no GPU."""

import platform

import torch

from playfield.benchmarks.common import machine
from playfield.benchmarks.gpu_parts.bench import Bench
from playfield.learners.core.device import set_up


def describe(bench: Bench) -> None:
    """Record the processor, the GPU and the versions."""
    bench.note(f"{machine()}, Python {platform.python_version()}, torch {torch.__version__}")
    precision = set_up(bench.device, "auto", 1)
    name = torch.cuda.get_device_name() if bench.on_gpu else "No GPU is used"
    bench.note(f"{name}; the precision is {precision}")
