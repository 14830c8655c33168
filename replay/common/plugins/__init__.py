"""A plug-in is a user's class, named as `module:Name`. A run keeps a snapshot of its source.

The run's `code` setting is that snapshot's hash. Workers, `eval` and `resume` therefore use the
code that the run began with, on any machine, and however the user's files have changed since.
"""

from playfield.replay.common.plugins.loading import (
    WORKING_FOLDER,
    add_working_folder,
    blaming,
    is_reference,
    load,
    name_of,
)
from playfield.replay.common.plugins.snapshot import Snapshot, find_snapshot
from playfield.replay.common.plugins.sources import take_snapshot

__all__ = [
    "WORKING_FOLDER",
    "Snapshot",
    "add_working_folder",
    "blaming",
    "find_snapshot",
    "is_reference",
    "load",
    "name_of",
    "take_snapshot",
]
