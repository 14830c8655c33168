"""On Ray, each worker is a Ray actor."""

import logging
import os
import re
import secrets
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import ray
import ray.cloudpickle
from ray._private import ray_constants
from ray._private.state import available_resources_per_node
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.job_config import JobConfig
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from typing_extensions import override

from playfield.cluster.backends.backend import AnyWorker, Backend, Resources
from playfield.cluster.backends.embedded import LOOPBACK_ENVIRONMENT, ROOT
from playfield.cluster.backends.gpu_peers import build_seeing_all_gpus
from playfield.cluster.backends.host_process import ray_environment
from playfield.cluster.backends.ray_actor import RayActor
from playfield.cluster.backends.signals import keeping_handlers
from playfield.cluster.metrics.loggers import Logger
from playfield.replay.common.errors import (
    SOURCE_FOLDERS,
    InputError,
    PlayfieldError,
    WorkerLostError,
)
from playfield.replay.common.handle import Future, Handle

_QUIET = {
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # the driver reports the first itself
    "RAY_SCHEDULER_EVENTS": "0",  # actors that wait for a core do so on purpose
}


@dataclass(eq=False)
class RayFuture:
    """This is a call to a Ray actor."""

    worker: str
    ref: Any

    def result(self) -> Any:
        """Wait for the call. Raise WorkerLostError if Ray failed, and not the worker's code."""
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
    """This handle calls a worker through its Ray actor."""

    name: str
    actor: Any

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start the call, under a name that the dashboard shows."""
        call = self.actor.call.options(name=f"{self.name}.{method.__name__}")
        return RayFuture(self.name, call.remote(method.__name__, *args, **kwargs))


class GaugeLogger(Logger):
    """This logger offers a run's latest figures to Prometheus, through Ray."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._gauges: dict[str, Gauge] = {}

    @override
    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            if name not in self._gauges:
                allowed = re.sub("[^a-zA-Z0-9_]", "_", name)  # a plug-in's may have any name
                self._gauges[name] = Gauge(f"playfield_{allowed}", name.replace("_", " "), ("run",))
            self._gauges[name].set(value, {"run": self._run})


class RayBackend(Backend):
    """This backend runs the workers of one run on the Ray that this process has joined."""

    def __init__(self, dashboard: str | None, embedded: bool, logs_work: bool = True) -> None:
        self.dashboard = dashboard
        self.start_dashboard: Callable[[], None] | None = None  # of an embedded Ray
        self.is_cluster = not embedded
        self._logs_work = logs_work
        self._namespace = f"playfield-{secrets.token_hex(4)}"  # so that runs can share a Ray
        self._alive: set[RayHandle] = set()
        self._home = str(Path.home()) if embedded else None
        self._roles: dict[str, Any] = {}

    @override
    def nodes(self) -> list[Resources]:
        free = available_resources_per_node()
        here = ray.get_runtime_context().get_node_id()
        alive = {n["NodeID"]: n["NodeManagerAddress"] for n in ray.nodes() if n["Alive"]}
        nodes = []
        for node in sorted(
            alive.keys() & free.keys(), key=lambda each: (each != here, alive[each])
        ):
            cpus, gpus, memory = (free[node].get(name, 0) for name in ("CPU", "GPU", "memory"))
            nodes.append(Resources(cpus, gpus, memory, node, address=alive[node]))
        return nodes

    @override
    def spawn(
        self, name: str, build: Callable[[], AnyWorker], claim: Resources
    ) -> Handle[AnyWorker]:
        role = name.partition("-")[0].title()  # the dashboard groups actors by class
        if role not in self._roles:
            self._roles[role] = ray.remote(type(role, (RayActor,), {}))
        if claim.gpus and claim.sees_all_gpus:
            build = partial(build_seeing_all_gpus, build)
        strategy: Any = "SPREAD"
        if claim.node:
            soft = not claim.pinned
            strategy = NodeAffinitySchedulingStrategy(claim.node, soft, soft)
        actor = (
            self._roles[role]
            .options(
                name=name,
                namespace=self._namespace,
                num_cpus=claim.cpus,
                num_gpus=claim.gpus,
                memory=int(claim.memory) or None,
                scheduling_strategy=strategy,
            )
            .remote(name, ray.cloudpickle.dumps(build), os.getcwd(), self._home, self._logs_work)
        )
        handle = RayHandle(name, actor)
        self._alive.add(handle)
        return handle

    @override
    def workers_are_ready(self) -> None:
        if self.start_dashboard:
            self.start_dashboard()

    @override
    def address_of(self, handle: Handle[Any]) -> Future[str]:
        worker = cast(RayHandle, handle)
        return RayFuture(worker.name, worker.actor.address.remote())

    @override
    def wait(self, futures: Sequence[Future[Any]], timeout: float) -> list[Future[Any]]:
        refs = [cast(RayFuture, future).ref for future in futures]
        done = set(ray.wait(refs, timeout=timeout)[0])
        if done and len(refs) > 1:
            done.update(ray.wait(refs, num_returns=len(refs), timeout=0)[0])
        return [future for future, ref in zip(futures, refs, strict=True) if ref in done]

    @override
    def put(self, value: Any) -> Any:
        return ray.put(value)

    @override
    def kill(self, handle: Handle[Any]) -> None:
        worker = cast(RayHandle, handle)
        ray.kill(worker.actor)
        self._alive.discard(worker)

    def kill_all(self) -> None:
        """End every worker that this backend has started."""
        for handle in list(self._alive):
            self.kill(handle)

    @override
    def logger(self, run: str) -> Logger:
        return GaugeLogger(run)

    def watching(self, patience: Callable[[], float]) -> AbstractContextManager[None]:
        """The driver never waits inside a call, so it gives up on a stuck worker by itself."""
        return nullcontext()


@contextmanager
def connect(address: str, embedded: bool) -> Iterator[RayBackend]:
    """Join the Ray at `address`. Leaving ends the run's actors."""
    one_attempt = {"RAY_gcs_server_port_wait_time_s": "1"}  # and not twenty
    with ray_environment(_QUIET | one_attempt), on_loopback() if embedded else nullcontext():
        try:
            _check_reachable(address)
            with tempfile.TemporaryDirectory() as scratch, keeping_handlers():
                # Other machines get the code from here, so they cannot run another version of it.
                runtime_env = None if embedded else {"py_modules": [_copy_package(Path(scratch))]}
                context = ray.init(
                    address,
                    runtime_env=runtime_env,
                    job_config=_job_without_our_folders(),
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
        except (OSError, RuntimeError, ValueError, RayError) as error:
            advice = "" if embedded else "; --address local starts one on this machine"
            raise InputError(
                f"cannot join Ray at {address}: {_first_line(error)}{advice}"
            ) from error
        try:
            yield RayBackend(context.dashboard_url, embedded)
        finally:
            ray.shutdown()


@contextmanager
def use_callers_ray(address: str | None) -> Iterator[RayBackend]:
    """Use the Ray that the calling program has joined. Leaving ends only our own actors."""
    joined = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", joined):
        raise InputError(
            f"address = {address!r}, but this program has already joined the Ray at {joined}; "
            "leave the address out, or call ray.shutdown() first"
        )
    # That Ray may show its workers' logs in the caller's own output.
    backend = RayBackend(dashboard=None, embedded=False, logs_work=False)
    with ray_environment(_QUIET):
        try:
            yield backend
        finally:
            backend.kill_all()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keep the driver on loopback, as an embedded Ray is. Ray reads this switch from the
    environment only when it is imported, which the calling program may have done already."""
    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        with ray_environment(LOOPBACK_ENVIRONMENT):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def _job_without_our_folders() -> JobConfig:
    """Ray would put the working directory first on each worker's path. It may be someone else's
    run, or hold a module with the name of an installed one."""

    class StaysEmpty(list[str]):
        def extend(self, folders: object) -> None:
            pass

        def __reduce__(self) -> tuple[Any, ...]:
            return list, ()

    job = JobConfig()
    job._py_driver_sys_path = StaysEmpty()
    return job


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
