"""Without a GPU, CUDA's streams and events are stood in for, and the CPU is the device."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core import staging
from playfield.learners.core.batches import Feeder
from playfield.learners.core.device import LearnerContext
from playfield.replay.frames import compress
from playfield.replay.queue import Unroll

from helpers import one_view

SPEC = one_view((1, 16, 16), 4)


class Flipped(Unroll):
    def decode(self, spec):
        batch = super().decode(spec)
        return batch | {"obs": 255 - batch["obs"]}


@dataclass
class Own:
    number: int

    def decode(self, spec):
        wide = np.arange(12.0).reshape(3, 4) + self.number
        return {"strided": wide.T, "alone": np.array(self.number), "none": np.zeros((0, 2), bool)}


def unroll(steps, rng, kind=Unroll):
    frames = rng.integers(256, size=(steps + 3, SPEC.frame_bytes), dtype=np.uint8)
    block, offset = np.divmod(np.arange(steps)[:, None, None] + np.arange(4), 8)
    columns = {"block": block, "offset": offset, "reward": rng.random((steps, 1), np.float32)}
    return kind(columns | {"mask": columns["reward"] > 0.5}, compress(frames))


class Event:
    """Its copy lasts until the host waits for it."""

    is_pending = False

    def record(self, stream):
        self.is_pending = True

    def synchronize(self):
        self.is_pending = False


@pytest.fixture
def pins(monkeypatch):
    """Stand in for CUDA, and return the sizes of the buffers that get pinned."""
    sizes = []
    empty, decode = torch.empty, staging.Slot.decode

    class Stream:
        def wait_event(self, event):
            assert event.is_pending

    def pinned(size, dtype, pin_memory):
        sizes.append(size)
        return empty(size, dtype=dtype)

    def decode_if_free(slot, *args):
        assert not slot.copied.is_pending, "the GPU may still be reading this slot"
        return decode(slot, *args)

    monkeypatch.setattr(staging.Slot, "decode", decode_if_free)
    monkeypatch.setattr(torch, "empty", pinned)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda device: Stream())
    return sizes


@pytest.mark.parametrize("device", ["cpu", "cuda", "stand-in"])
def test_kept_batches_are_what_their_own_decode_gives(device, request):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if device == "stand-in":
        request.getfixturevalue("pins")
        feeder = staging.Staging(SPEC, torch.device("cpu"))
    else:
        feeder = Feeder(LearnerContext(EnvSpec(SPEC, 2, False, {}), 0, torch.device(device)))
    rng = np.random.default_rng(0)
    packed = [unroll(steps, rng) for steps in rng.integers(1, 100, 30)]
    packed[10:10] = [Own(1), unroll(5, rng, Flipped), Own(2)]
    kept = [*feeder.batches(packed[:17]), *feeder.batches(iter(packed[17:]))]
    for each, batch in zip(packed, kept, strict=True):
        expected = each.decode(SPEC)
        assert batch.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_array_equal(batch[name].cpu().numpy(), array, strict=True)


def test_the_pinned_buffers_last_and_hold_each_frame_once(pins):
    feeder = staging.Staging(SPEC, torch.device("cpu"))
    packed = [unroll(60, np.random.default_rng(0))] * 12
    (batch, *_) = feeder.batches(packed)
    before = list(pins)
    assert len(list(feeder.batches(packed * 3))) == 36
    assert pins == before
    assert max(pins) < batch["obs"].nbytes / 3
