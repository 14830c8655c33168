from dataclasses import replace

import pytest

from playfield.learners.core.limiters import (
    OfflineLimiter,
    PolicyLagLimiter,
    RecordingLimiter,
    ReplayRatioLimiter,
)
from playfield.learners.core.phase import Phase, check_phases
from playfield.replay.common.errors import InputError
from playfield.replay.prioritized.table import PrioritizedTable
from playfield.replay.queue import QueueTable
from playfield.replay.table import Table

QUEUE, REPLAY = QueueTable(8, 0.9), PrioritizedTable(1000, 8, 1, 0.9)
ON_POLICY = Phase("on-policy", QUEUE, PolicyLagLimiter(QUEUE))
OFF_POLICY = Phase("off-policy", REPLAY, ReplayRatioLimiter(REPLAY, 1, 10))
READING = Phase("reading", Table(), OfflineLimiter())
RECORDING = Phase("recording", None, RecordingLimiter(), length=5)


@pytest.mark.parametrize(
    ("phases", "offline", "message"),
    [
        ([], False, "one Phase or more"),
        ([QUEUE], False, "one Phase or more"),
        ([ON_POLICY, OFF_POLICY], False, "should all have the same one"),
        ([ON_POLICY], True, "needs an OfflineConfig"),
        ([READING], False, "needs an OfflineConfig"),
        ([ON_POLICY, ON_POLICY], False, "a name of its own"),
        ([RECORDING], False, "no phase has a table"),
        ([replace(ON_POLICY, length=0)], False, "'on-policy' should be at least 1"),
        ([READING, ON_POLICY], False, "'reading' has no actors, so it needs a length"),
        ([replace(ON_POLICY, table=REPLAY)], False, "PolicyLagLimiter cannot pace a Prioritized"),
        ([replace(OFF_POLICY, table=QUEUE)], False, "ReplayRatioLimiter cannot pace a QueueTable"),
        ([replace(READING, table=QUEUE)], False, "OfflineLimiter cannot pace"),
        ([replace(RECORDING, table=QUEUE)], False, "RecordingLimiter cannot pace"),
        ([replace(ON_POLICY, in_first_round=False)], False, "in the first round"),
    ],
)
def test_phases_that_could_not_run_or_end_are_refused(phases, offline, message):
    with pytest.raises(InputError, match=message):
        check_phases(phases, offline)
