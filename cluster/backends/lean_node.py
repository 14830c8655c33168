"""A private Ray starts with only what workers need. `ray.init` has no options for that, so the
keeper gives it another class of node."""

import os
import time
from typing import Any, cast

import ray
import ray._private.node
import ray._private.worker
from typing_extensions import override

from playfield.cluster.backends.backend import this_machine

_POLL_SECONDS = 0.02
_RAYLET_SECONDS = 15  # after which Ray's own wait goes on, and reports a failure
_SYSTEM_CONFIG = {
    "prestart_worker_first_driver": False,  # or `ray.init` waits for a spare worker on each core
    # Ray's ten seconds in all, but without a whole second's pause after a socket was not ready.
    "raylet_client_connect_timeout_milliseconds": 20,
    "raylet_client_num_connect_attempts": 500,
}


class LeanNode(ray._private.node.Node):
    """This node puts off the dashboard, whose processes take seconds of CPU time to start."""

    def start_dashboard(self) -> str | None:
        """Start the dashboard and the monitor that reports to it. Return its address, if any."""
        # It would otherwise read the memory maps of its own dozen processes every five seconds.
        os.environ.setdefault("METRICS_RECORD_INTERVAL_S", "60")
        super().start_monitor()  # type: ignore[no-untyped-call]
        super().start_api_server(include_dashboard=None, raise_on_failure=False)
        return self.webui_url or None

    @override
    def start_api_server(self, **options: Any) -> None:
        """Leave this to `start_dashboard`."""

    @override
    def start_monitor(self) -> None:
        """Leave this to `start_dashboard`."""

    @override
    def start_log_monitor(self) -> None:
        """Start none. It only sends the workers' output to drivers, and ours wants none."""

    @override
    def start_ray_processes(self) -> None:
        """Also wait for the raylet, which Ray would look for only once a second."""
        super().start_ray_processes()  # type: ignore[no-untyped-call]
        deadline = time.monotonic() + _RAYLET_SECONDS
        while not self.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def start_ray() -> LeanNode:
    """Start Ray, which from then on is changed for this whole process, and return its node."""
    vars(ray._private.node)["Node"] = LeanNode
    machine = this_machine()
    ray.init(
        address="local",
        num_cpus=int(machine.cpus),
        # Messages are few and compressed; the rest of the memory is for the replay.
        object_store_memory=int(min(2 << 30, 0.15 * machine.memory)),
        dashboard_host="127.0.0.1",
        log_to_driver=False,
        _system_config=_SYSTEM_CONFIG,
    )
    return cast(LeanNode, ray._private.worker._global_node)
