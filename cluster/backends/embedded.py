"""A run's private Ray listens on loopback only, contacts no one, and is gone when the run is.

A keeper process starts it in a session of its own, so a signal to the terminal's process group
reaches the driver alone, which can still save. The keeper ends Ray when its stdin closes, and the
kernel does that even for a driver that was killed.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from playfield.cluster.backends import keeper
from playfield.replay.common.errors import InputError, PlayfieldError

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, binds to loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}


class EmbeddedRay(NamedTuple):
    """This is a running private Ray."""

    address: str
    start_dashboard: Callable[[], None]  # which does not wait for it


@contextmanager
def embedded_ray(on_dashboard: Callable[[str], None] | None = None) -> Iterator[EmbeddedRay]:
    """Start Ray. Its dashboard follows once it is asked for, or after some seconds, and another
    thread then calls `on_dashboard` with its address."""
    with (
        tempfile.TemporaryDirectory(prefix="playfield-ray-", ignore_cleanup_errors=True) as home,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", keeper.__name__, home],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | LOOPBACK_ENVIRONMENT | {"PYTHONPATH": _path_to_package(Path(home))},
            start_new_session=True,
        ) as process,
    ):
        requests, replies = process.stdin, process.stdout
        assert requests and replies

        def send(request: bytes) -> None:
            with suppress(BrokenPipeError):  # the workers then report that Ray is gone
                os.write(requests.fileno(), request)

        def await_dashboard() -> None:
            if (address := json.loads(replies.readline() or "null")) and on_dashboard:
                on_dashboard(address)

        waiter = threading.Thread(target=await_dashboard, daemon=True)
        has_failed = False
        try:
            import ray  # noqa: F401  # loads while the keeper starts up

            if not (line := replies.readline()):
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise PlayfieldError(f"Ray did not start ({cause}); --inline runs without it")
            waiter.start()
            yield EmbeddedRay(json.loads(line), partial(send, keeper.START_DASHBOARD))
        except Exception as error:
            has_failed = not isinstance(error, InputError)
            raise
        finally:
            if not has_failed:
                send(keeper.DROP_LOGS)
            requests.close()
            process.wait()  # until Ray is gone
            if waiter.is_alive():
                waiter.join()


def _path_to_package(home: Path) -> str:
    """Return a PYTHONPATH on which `playfield` is this very copy, whatever its folder is called."""
    folder = home / "package"
    folder.mkdir()
    (folder / "playfield").symlink_to(ROOT)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
