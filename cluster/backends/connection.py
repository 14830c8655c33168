"""A command's workers run in this process, on a Ray of its own, or on a cluster."""

import os
import shlex
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import yaml

from playfield.cluster.backends.backend import Backend, Resources, this_machine
from playfield.cluster.backends.embedded import embedded_ray
from playfield.cluster.backends.host_process import keeping_torch_state
from playfield.cluster.backends.inline import InlineBackend
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.composed import Config
from playfield.replay.common import clock
from playfield.replay.common.errors import InputError

_connection = threading.Lock()


def cluster_address(config: Config) -> str | None:
    """Return the cluster to join, if any. Ray sets RAY_ADDRESS for a submitted job."""
    address = config.address or os.environ.get("RAY_ADDRESS")
    if config.inline or address == "local":
        return None
    if address and address != "auto":
        return address
    # Ray's own `auto` would join anyone's cluster, and send it the code and the token.
    if noted := _noted_address():
        return noted
    if address == "auto" or (config.nodes or 1) > 1:
        return _running_address()
    return None


def _noted_address() -> str | None:
    """`ray start` leaves a note, and `ray stop` removes it. Any user can write in that folder."""
    temp = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    with suppress(OSError):
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(Path(temp, "ray", "ray_current_cluster"), flags)) as note:
            facts = os.fstat(note.fileno())
            if facts.st_uid == os.getuid() and not facts.st_mode & stat.S_IWOTH:
                return note.read().strip()
    return None


def _running_address() -> str:
    """Find the cluster of a Ray node that this user runs on this machine."""
    for process in psutil.process_iter(["name", "uids", "cmdline"]):
        if process.info["name"] == "raylet" and process.info["uids"].real == os.getuid():
            for word in process.info["cmdline"] or ():
                if word.startswith("--gcs-address="):
                    return str(word.partition("=")[2])
    raise InputError(
        "cannot join Ray: you run no node of a cluster on this machine; give --address HOST:PORT, "
        "or --address local to start one"
    )


def expected_nodes() -> int:
    """Return how many nodes are always to be there, if `ray up` made this head, or else 1."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    cluster = yaml.safe_load(file.read_bytes()) if file.exists() else {}
    return 1 + sum(
        int(kind.get("min_workers", 0)) for kind in cluster.get("available_node_types", {}).values()
    )


def wait_for_nodes(backend: Backend, count: int, minutes: float, terminal: Terminal) -> None:
    """Wait until `count` nodes have joined, but for no more than these minutes."""
    deadline = clock.now() + 60 * minutes
    said = 0
    while (joined := len(backend.nodes())) < count:
        if clock.now() > deadline:
            raise InputError(
                f"only {joined} of {count} nodes have joined after {minutes:g} minutes; "
                f"`ray status` may say why, and --nodes {joined} starts without the others"
            )
        if joined != said:
            terminal.print(f"Waiting for nodes: {joined} of {count} have joined")
            said = joined
        time.sleep(1)


@contextmanager
def open_backend(
    config: Config, terminal: Terminal, check_fit: Callable[[Resources], object] | None = None
) -> Iterator[Backend]:
    """Yield the place where the workers are to run. Leaving ends them.

    `check_fit` refuses what this machine cannot hold, before the wait for an embedded Ray.
    """
    if config.inline:
        with keeping_torch_state():
            yield InlineBackend()
        return
    if _caller_has_ray():
        from playfield.cluster.backends.ray_backend import use_callers_ray

        with use_callers_ray(config.address) as backend:
            wait_for_nodes(backend, config.nodes or 1, config.wait_minutes, terminal)
            yield backend
        return
    with ExitStack() as stack:
        stack.enter_context(_only_connection())
        address = joined = cluster_address(config)
        start_dashboard = None
        if address is None:
            if check_fit:  # only Ray knows about GPUs
                needs_gpus = "cuda" in (config.device, config.actor_device)
                check_fit(this_machine(config.learners if needs_gpus else 0))
            terminal.print("Starting Ray on this machine alone")
            embedded = embedded_ray(partial(_announce_dashboard, terminal))
            address, start_dashboard = stack.enter_context(embedded)
        from playfield.cluster.backends.ray_backend import connect

        backend = stack.enter_context(connect(address, embedded=not joined))
        backend.start_dashboard = start_dashboard
        if joined:
            wait_for_nodes(backend, config.nodes or expected_nodes(), config.wait_minutes, terminal)
            nodes = backend.nodes()
            terminal.print(
                f"Joined Ray at {address}: {len(nodes)} node(s), with "
                f"{sum(n.cpus for n in nodes):g} CPUs and {sum(n.gpus for n in nodes):g} GPUs free"
            )
        if backend.dashboard:
            _announce_dashboard(terminal, backend.dashboard)
        yield backend


def _announce_dashboard(terminal: Terminal, address: str) -> None:
    command = shlex.join([str(Path(sys.executable).with_name("ray")), "get-auth-token"])
    terminal.print(
        f"Dashboard: http://{address}", f"  log in with the token that this prints: {command}"
    )


def _caller_has_ray() -> bool:
    ray = sys.modules.get("ray")
    return not _connection.locked() and ray is not None and ray.is_initialized()


@contextmanager
def _only_connection() -> Iterator[None]:
    """A process has one connection to Ray, and the call that made it also ends it."""
    if not _connection.acquire(blocking=False):
        raise InputError(
            "another call in this process is using a Ray of its own; for several at once, call "
            "ray.init() first, or give inline=True"
        )
    try:
        yield
    finally:
        _connection.release()
