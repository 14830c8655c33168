"""A call into Playfield changes some of its process's settings, and puts them back afterwards."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def collect_garbage_lazily() -> None:
    """Make full collections rare, for good, so only in a process that is Playfield's own.

    They find nothing while modules are imported, and yet take a fifth of that time. Young objects,
    such as those of one update, are collected as often as before.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)


@contextmanager
def keeping_torch_state() -> Iterator[None]:
    """Restore torch's thread count and its global generators, which workers set for themselves."""
    import torch

    threads = torch.get_num_threads()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def ray_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for a while. Any others that Ray sets for itself are undone too."""

    names = "RAY_", "PYTHONBREAKPOINT"

    def rays() -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name.startswith(names)}

    before = rays()
    os.environ.update(values)
    try:
        yield
    finally:
        for name in rays().keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
