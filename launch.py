"""This starts the command line: `python launch.py` in a clone, or `playfield` once installed."""

import importlib.util
import sys
from pathlib import Path

if not __package__:
    # This folder is the package, whatever the clone is called. Python has put it on the path,
    # where its folders would hide other modules named `kernels` or `replay`.
    root = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if folder != str(root)]
    spec = importlib.util.spec_from_file_location("playfield", root / "__init__.py")
    assert spec and spec.loader
    sys.modules["playfield"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["playfield"])

from playfield.cluster.cli.main import main, run_and_exit

__all__ = ["main", "run_and_exit"]

if __name__ == "__main__":
    run_and_exit()
