"""TensorboardX's reading of the format is the oracle."""

import math

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from playfield.cluster.metrics import events


def read(data):
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        for start, stop in ((0, 8), (12, end)):
            assert int.from_bytes(data[stop : stop + 4], "little") == masked_crc32c(
                data[start:stop]
            )
        yield Event.FromString(data[12:end])
        data = data[end + 4 :]


def test_records_are_what_tensorboard_reads():
    values = {"score": -21, "größe": 0.5, "x" * 300: 1e300}
    version, start, row = read(events.opening(128) + events.scalars(2**40, values))
    assert version.file_version == "brain.Event:2"
    assert (start.step, start.session_log.status) == (128, SessionLog.START)
    assert row.step == 2**40 and row.wall_time >= version.wall_time > 1e9
    found = {each.tag: each.simple_value for each in row.summary.value}
    assert found == values | {"x" * 300: math.inf}
