"""Some functions cannot be captured, and then run as they are."""

import sysconfig
import traceback
from pathlib import Path

_OURS = str(Path(__file__).parent)


class UncapturableError(Exception):
    """The function does something that a replay could not repeat. The message says what."""


def place(frames: traceback.StackSummary) -> str:
    """Return the innermost of these frames that is neither torch's nor this package's."""
    import torch

    skipped = (
        _OURS,
        str(Path(torch.__file__).parent),
        sysconfig.get_path("stdlib") + "/contextlib",
    )
    own = [frame for frame in frames if not frame.filename.startswith(skipped)]
    return f" (line {own[-1].lineno} of {Path(own[-1].filename).name})" if own else ""
