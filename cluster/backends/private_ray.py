"""A program can have the Ray that a run starts for itself, for its own use of Ray, such as Tune."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from playfield.cluster.backends.embedded import embedded_ray
from playfield.cluster.backends.ray_backend import on_loopback
from playfield.cluster.backends.signals import keeping_handlers
from playfield.replay.common.errors import InputError


@contextmanager
def private_ray() -> Iterator[None]:
    """Start a Ray on this machine and join it, in place of `ray.init()`.

    It listens on loopback only, contacts no one, and ends with the `with` block.
    """
    if ray.is_initialized():
        raise InputError("this program has already joined a Ray; call ray.shutdown() first")
    # That Ray has a home folder of its own, and workers need the user's, which says what to trust.
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    with embedded_ray() as (address, _), on_loopback():
        with keeping_handlers():
            ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
        try:
            yield
        finally:
            ray.shutdown()
