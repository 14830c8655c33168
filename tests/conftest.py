import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from playfield import launch

import fixtures  # noqa: F401  # registers the scripted envs

# A shell ignores Ctrl-C in what it starts in the background, and `nohup` a hang-up. Playfield would
# leave them ignored, here and in the processes that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, signal.SIG_DFL)

for name in ("RAY_ADDRESS", "FORCE_COLOR", "TTY_COMPATIBLE", "SDL_VIDEODRIVER", "PYTHONDEVMODE"):
    os.environ.pop(name, None)

if "PYTEST_XDIST_WORKER" in os.environ:
    os.nice(15)  # as Ray's workers are, whom a test beside them would otherwise starve


class NoReadBack(TorchDispatchMode):
    """Refuses what would stall a GPU: a value read into Python, or a shape that depends on one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not tags & set(func.tags), func
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def own_trust(monkeypatch, tmp_path_factory):
    """Each test is a user who has trusted nothing yet."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def no_read_back():
    return NoReadBack()


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, from an empty folder: (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))  # this machine may be a node of a cluster
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args):
        code = launch.main([str(arg) for arg in args])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def refuses(cli):
    """Checks that a command fails as bad input, in one line, and leaves nothing new behind."""

    def run(*args, naming):
        before = set(Path().rglob("*"))
        code, _, stderr = cli(*args)
        assert (code, stderr.count("\n")) == (2, 1) and naming in stderr, stderr
        assert set(Path().rglob("*")) == before

    return run
