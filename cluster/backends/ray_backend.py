"""Workers as Ray actors."""

import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import ray
import ray.cloudpickle
from ray._private.state import available_resources_per_node
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from playfield.cluster.backends.backend import Resources
from playfield.cluster.backends.embedded import ROOT
from playfield.cluster.backends.ray_actor import RayActor
from playfield.cluster.backends.signals import keeping_handlers
from playfield.replay.common.errors import (
    SOURCE_FOLDERS,
    InputError,
    PlayfieldError,
    WorkerLostError,
)
from playfield.replay.common.handle import Future, Handle


@dataclass(eq=False)
class RayFuture:
    worker: str
    ref: Any

    def result(self) -> Any:
        try:
            return ray.get(self.ref)
        except RayTaskError as error:
            cause = error.cause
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

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = self.actor.call.options(name=f"{self.name}.{method.__name__}")
        return RayFuture(self.name, call.remote(method.__name__, *args, **kwargs))


class RayBackend:
    def __init__(self, dashboard: str | None, embedded: bool) -> None:
        self.dashboard, self.is_cluster = dashboard, not embedded
        self._home = str(Path.home()) if embedded else None
        self._roles: dict[str, Any] = {}
        self._gauges: dict[str, Gauge] = {}

    def nodes(self) -> list[Resources]:
        free, here = available_resources_per_node(), ray.get_runtime_context().get_node_id()
        alive = {n["NodeID"]: n["NodeManagerAddress"] for n in ray.nodes() if n["Alive"]}
        nodes = []
        for node in sorted(
            alive.keys() & free.keys(), key=lambda each: (each != here, alive[each])
        ):
            cpus, gpus, memory = (free[node].get(name, 0) for name in ("CPU", "GPU", "memory"))
            nodes.append(Resources(cpus, gpus, memory, node, address=alive[node]))
        return nodes

    def spawn(self, name: str, build: Callable[[], object], claim: Resources) -> Handle[Any]:
        role = name.partition("-")[0].title()  # the dashboard groups actors by class
        if role not in self._roles:
            self._roles[role] = ray.remote(type(role, (RayActor,), {}))
        soft = not claim.pinned
        near = claim.node and NodeAffinitySchedulingStrategy(claim.node, soft, soft)
        actor = (
            self._roles[role]
            .options(
                name=name,
                num_cpus=claim.cpus,
                num_gpus=claim.gpus,
                memory=int(claim.memory) or None,
                scheduling_strategy=near or "SPREAD",
            )
            .remote(name, ray.cloudpickle.dumps(build), os.getcwd(), self._home)
        )
        return RayHandle(name, actor)

    def address_of(self, handle: Handle[Any]) -> Future[str]:
        worker = cast(RayHandle, handle)
        return RayFuture(worker.name, worker.actor.address.remote())

    def wait(self, futures: Sequence[Future[Any]], timeout: float) -> list[Future[Any]]:
        refs = [cast(RayFuture, future).ref for future in futures]
        done = set(ray.wait(refs, timeout=timeout)[0])
        if done and len(refs) > 1:
            done.update(ray.wait(refs, num_returns=len(refs), timeout=0)[0])
        return [future for future, ref in zip(futures, refs, strict=True) if ref in done]

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def kill(self, handle: Handle[Any]) -> None:
        ray.kill(cast(RayHandle, handle).actor)

    def report(self, run: str, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name not in self._gauges:
                self._gauges[name] = Gauge(f"playfield_{name}", name.replace("_", " "), ("run",))
            self._gauges[name].set(value, {"run": run})

    def watching(self, patience: Callable[[], float]) -> AbstractContextManager[None]:
        """The driver never waits inside a call, so it gives up on a stuck worker by itself."""
        return nullcontext()


@contextmanager
def connect(address: str, embedded: bool) -> Iterator[RayBackend]:
    """Join the Ray at `address`. Leaving ends the run's actors."""
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # the driver reports the first itself
    os.environ["RAY_SCHEDULER_EVENTS"] = "0"  # actors that wait for a core do so on purpose
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")  # one attempt, and not twenty
    try:
        _check_reachable(address)
        # Ray puts the working directory on each worker's path, and it may be someone else's run.
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch), keeping_handlers():
            # Other machines get the code from here, so they cannot run another version of it.
            runtime_env = None if embedded else {"py_modules": [_copy_package(Path(scratch))]}
            context = ray.init(
                address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR
            )
    except (OSError, RuntimeError, ValueError, RayError) as error:
        advice = "" if embedded else "; --address local starts one on this machine"
        raise InputError(f"cannot join Ray at {address}: {_first_line(error)}{advice}") from error
    try:
        yield RayBackend(context.dashboard_url, embedded)
    finally:
        ray.shutdown()


def _copy_package(folder: Path) -> str:
    """Copy the source into `folder`, without the runs and data that a clone also holds."""
    package = folder / "package" / "playfield"
    for name in SOURCE_FOLDERS:
        shutil.copytree(ROOT / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "__init__.py", package)
    return str(package)


def _check_reachable(address: str) -> None:
    """Ray itself retries a dead address for minutes."""
    url = urlsplit(f"//{address}")
    if "://" in address or url.port is None:
        raise ValueError("an address is `auto`, `local` or HOST:PORT")
    socket.create_connection((url.hostname, url.port), timeout=5).close()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
