"""A run is saved as well as it can be when something else has gone wrong."""

import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from playfield.cluster.driver.workers import TimedOutError, Workers
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import claim
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.composed import Config
from playfield.replay.common import clock
from playfield.replay.common.errors import DiskError

DISK_PATIENCE_SECONDS = 15
Result = TypeVar("Result")


def patiently(write: Callable[[], Result]) -> Result:
    """Try a last write again for a while, since a shared disk is often full only briefly."""
    deadline = clock.now() + DISK_PATIENCE_SECONDS
    while clock.now() < deadline:
        with suppress(OSError, DiskError):
            return write()
        time.sleep(1)
    return write()


def save_what_can_be_saved(
    run: RunFolder, config: Config, counters: Counters, workers: Workers
) -> str | None:
    """Try ever more modest saves. Return where the run is saved, or None if it could not be."""
    for with_replay in (True, False):
        try:
            checkpoint = run.save(config, counters, workers.save(with_replay))
        except TimedOutError:  # the learner is silent, and would be again
            return None
        except Exception:
            continue
        return f"saved {checkpoint.path}{'' if with_replay else ', without the replay'}"
    with suppress(OSError):
        spare = RunFolder(Path(tempfile.mkdtemp(prefix="playfield-rescued-")))
        with suppress(Exception):
            spare.write_config(config)
            claim(spare, config, is_new=True)
            spare.save(config, counters, workers.save(with_replay=False))
            return f"saved the learner in {spare.path}, which can be resumed"
        shutil.rmtree(spare.path)
    return None
