import signal
import sys

import pytest

import launch


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, from an empty folder: (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    handler = signal.getsignal(signal.SIGTERM)

    def run(*args):
        code = launch.main([str(arg) for arg in args])
        return code, *capsys.readouterr()

    yield run
    signal.signal(signal.SIGTERM, handler)
