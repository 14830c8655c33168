"""Help and advice name the command as the user types it."""

import sys
from pathlib import Path


def program() -> list[str]:
    """Return the words that start Playfield's command line."""
    return ["python", sys.argv[0]] if Path(sys.argv[0]).name == "launch.py" else ["playfield"]
