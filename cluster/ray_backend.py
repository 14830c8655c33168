"""Workers as Ray actors."""

import logging
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import urlsplit

import ray
from ray._private.services import canonicalize_bootstrap_address
from ray._private.state import available_resources_per_node
from ray.exceptions import RayActorError, RayError, RayTaskError

from cluster.backend import Resources, WorkerLostError
from cluster.embedded import ROOT
from replay.errors import InputError, PlayfieldError
from replay.handle import Future, Handle

PACKAGES = ("actors", "cluster", "kernels", "learners", "replay")


class Host:
    """The Ray actor around a worker. It builds the worker itself, so the driver need not be able
    to import what the worker does."""

    def __init__(self, name: str, build: Callable[[], object], cwd: str, home: str | None) -> None:
        self._name = name
        if home is not None:  # only Ray's own processes keep the private one
            os.environ["HOME"] = home
        sys.path.append(cwd)  # for `module:Id` envs
        self._error: Exception | None = None
        try:
            self._worker = build()
        except Exception as error:  # raised from here, it would look like a lost process
            self._error = error

    def __repr__(self) -> str:
        return self._name

    def call(self, method: str, *args: Any) -> Any:
        if self._error is not None:
            raise self._error
        return getattr(self._worker, method)(*args)


@dataclass(eq=False)
class RayFuture:
    worker: str
    ref: Any

    def result(self) -> Any:
        try:
            return ray.get(self.ref)
        except RayTaskError as error:
            cause = error.cause
            if isinstance(cause, WorkerLostError):  # another worker, which this one called
                raise PlayfieldError(str(cause)) from error
            if isinstance(cause, PlayfieldError):
                raise cause from error
            raise PlayfieldError(f"{self.worker}: {type(cause).__name__}: {cause}") from error
        except RayError as error:
            reason = "its process died" if isinstance(error, RayActorError) else _first_line(error)
            raise WorkerLostError(f"{self.worker} was lost: {reason}") from error


@dataclass(eq=False)
class RayHandle:
    name: str
    actor: Any

    def call(self, method: str, *args: Any) -> Future:
        call = self.actor.call.options(name=f"{self.name}.{method}")
        return RayFuture(self.name, call.remote(method, *args))


class RayBackend:
    def __init__(self, dashboard: str | None, home: str | None) -> None:
        self.dashboard = dashboard
        self._home = home

    def nodes(self) -> list[Resources]:
        return [
            Resources(free.get("CPU", 0), free.get("GPU", 0), free.get("memory", 0))
            for free in available_resources_per_node().values()
        ]

    def spawn(self, name: str, build: Callable[[], object], claim: Resources) -> Handle:
        role = name.partition("-")[0].title()  # the dashboard groups actors by class
        actor: Any = (
            ray.remote(type(role, (Host,), {}))
            .options(
                name=name,
                num_cpus=claim.cpus,
                num_gpus=claim.gpus,
                memory=int(claim.memory) or None,
                scheduling_strategy="SPREAD",
            )
            .remote(name, build, os.getcwd(), self._home)
        )
        return RayHandle(name, actor)

    def wait(self, futures: Sequence[Future], timeout: float) -> list[Future]:
        refs = [cast(RayFuture, future).ref for future in futures]
        done = set(ray.wait(refs, timeout=timeout)[0])
        if done and len(refs) > 1:
            done.update(ray.wait(refs, num_returns=len(refs), timeout=0)[0])
        return [future for future, ref in zip(futures, refs, strict=True) if ref in done]

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def kill(self, handle: Handle) -> None:
        ray.kill(cast(RayHandle, handle).actor)


@contextmanager
def connect(address: str, embedded: bool) -> Iterator[RayBackend]:
    """Join the Ray at `address`. Leaving ends the run's actors."""
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # the driver reports the first itself
    # Other machines get the code from here, so they cannot run another version of it.
    runtime_env = None if embedded else {"py_modules": [str(ROOT / name) for name in PACKAGES]}
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")  # one attempt, and not twenty
    try:
        _check_reachable(address)
        # Ray puts the working directory first on each worker's path, where a user's `replay.py`
        # would hide ours.
        with tempfile.TemporaryDirectory() as empty, chdir(empty):
            context = ray.init(
                address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR
            )
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise InputError(f"cannot join Ray at {address}: {_first_line(error)}") from error
    try:
        yield RayBackend(context.dashboard_url, os.environ.get("HOME") if embedded else None)
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself retries a dead address for minutes."""
    if address == "auto":  # which may name a head that is long gone
        address = str(canonicalize_bootstrap_address(address))
    url = urlsplit(f"//{address}")
    if "://" in address or url.port is None:
        raise ValueError("an address is `auto` or HOST:PORT")
    socket.create_connection((url.hostname, url.port), timeout=5).close()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
