"""The keeper process starts a run's private Ray, and ends it when its own stdin closes.

It prints two lines of JSON: Ray's address, and later the dashboard's.
"""

import ctypes
import json
import os
import shutil
import signal
import site
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from playfield.cluster.backends.host_process import collect_garbage_lazily
from playfield.cluster.backends.signals import SIGNALS

START_DASHBOARD = b"d"
DROP_LOGS = b"."  # nobody will ask what went wrong
_DASHBOARD_SECONDS = 20  # after which it is started unasked
_HEAD_START_SECONDS = 1  # for the workers' first calls


def _keep(home: Path) -> None:
    # A scheduler signals every process of a job. Ray's inherit this, and last until the save.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    collect_garbage_lazily()
    sessions: list[Path] = []
    if psutil.LINUX:
        pr_set_child_subreaper = 36  # Ray's orphans become ours, so none is missed below
        ctypes.CDLL(None).prctl(pr_set_child_subreaper, 1, 0, 0, 0)
    asked = threading.Event()
    ending = threading.Thread(target=_obey_the_driver, args=(home, sessions, asked), daemon=True)
    ending.start()
    _move_home(home)
    from playfield.cluster.backends.lean_node import start_ray

    node = start_ray()
    sessions.append(Path(node.get_session_dir_path()))
    print(json.dumps(node.gcs_address), flush=True)
    asked.wait(_DASHBOARD_SECONDS)
    time.sleep(_HEAD_START_SECONDS)
    with suppress(Exception):  # the run needs no dashboard, and may be ending
        print(json.dumps(node.start_dashboard()), flush=True)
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


def _obey_the_driver(home: Path, sessions: list[Path], asked: threading.Event) -> None:
    while (request := os.read(sys.stdin.fileno(), 1)) == START_DASHBOARD:
        asked.set()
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
    if request != DROP_LOGS:
        sessions.clear()
    for session in sessions:
        shutil.rmtree(session, ignore_errors=True)
        with suppress(OSError):
            if (latest := session.with_name("session_latest")).readlink() == session:
                latest.unlink()
    os._exit(0)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]))
