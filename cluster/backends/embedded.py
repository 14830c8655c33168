"""A run's private Ray listens on loopback only, contacts no one, and is gone when the run is.

A keeper process starts it in a session of its own, so a signal to the terminal's process group
reaches the driver alone, which can still save. The keeper ends Ray when its stdin closes, and the
kernel does that even for a driver that was killed.
"""

import ctypes
import json
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from playfield.cluster.backends.backend import this_machine
from playfield.cluster.backends.signals import SIGNALS
from playfield.replay.common.errors import InputError, PlayfieldError

ROOT = Path(__file__).resolve().parents[2]
_DROP_LOGS = b"."  # tells the keeper that nobody will ask what went wrong
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, binds to loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}


@contextmanager
def embedded_ray() -> Iterator[str]:
    """Start Ray, and yield its address."""
    with (
        tempfile.TemporaryDirectory(prefix="playfield-ray-", ignore_cleanup_errors=True) as home,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, home],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | LOOPBACK_ENVIRONMENT | {"PYTHONPATH": _path_to_package(Path(home))},
            start_new_session=True,
        ) as keeper,
    ):
        has_failed = False
        try:
            import ray  # noqa: F401  # loads while the keeper starts up

            assert keeper.stdout is not None
            if not (line := keeper.stdout.readline()):
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise PlayfieldError(f"Ray did not start ({cause}); --inline runs without it")
            yield json.loads(line)
        except Exception as error:
            has_failed = not isinstance(error, InputError)
            raise
        finally:
            # This closes its stdin, and waits until Ray is gone.
            keeper.communicate(b"" if has_failed else _DROP_LOGS)


def _path_to_package(home: Path) -> str:
    """Return a PYTHONPATH on which `playfield` is this very copy, whatever its folder is called."""
    folder = home / "package"
    folder.mkdir()
    (folder / "playfield").symlink_to(ROOT)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _keep(home: Path) -> None:
    # A scheduler signals every process of a job. Ray's inherit this, and last until the save.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    sessions: list[Path] = []
    if psutil.LINUX:
        pr_set_child_subreaper = 36  # Ray's orphans become ours, so none is missed below
        ctypes.CDLL(None).prctl(pr_set_child_subreaper, 1, 0, 0, 0)
    ending = threading.Thread(target=_end_with_the_driver, args=(home, sessions), daemon=True)
    ending.start()
    _move_home(home)
    import ray

    machine = this_machine()
    context: Any = ray.init(
        address="local",
        num_cpus=int(machine.cpus),
        # Messages are few and compressed; the rest of the memory is for the replay.
        object_store_memory=int(min(2 << 30, 0.15 * machine.memory)),
        dashboard_host="127.0.0.1",
        log_to_driver=False,
    )
    sessions.append(Path(context["session_dir"]))
    print(json.dumps(ray.get_runtime_context().gcs_address), flush=True)
    ending.join()


def _move_home(home: Path) -> None:
    """Ray asks cloud metadata addresses where it is, unless its HOME has a bootstrap config."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    # The token stays in the user's HOME, where the driver and `ray get-auth-token` look for it.
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    if (token := Path.home() / ".ray" / "auth_token").exists():
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))


def _end_with_the_driver(home: Path, sessions: list[Path]) -> None:
    drops_logs = os.read(sys.stdin.fileno(), 1) == _DROP_LOGS
    # Nothing in this Ray outlives the run, so there is nothing to shut down gracefully. A process
    # in a session of its own is there to tidy up after a killed worker, and gets a moment for it.
    deadline = time.monotonic() + 3
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(child.pid) == os.getsid(0) or time.monotonic() > deadline:
                    child.kill()
        psutil.wait_procs(children, timeout=0.2)
    shutil.rmtree(home, ignore_errors=True)
    if not drops_logs:
        sessions.clear()
    for session in sessions:
        shutil.rmtree(session, ignore_errors=True)
        with suppress(OSError):
            if (latest := session.with_name("session_latest")).readlink() == session:
                latest.unlink()
    os._exit(0)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]))
