import json

import numpy as np
import pytest

from playfield.learners.core.checkpoint import MANIFEST, Checkpoint, Counters
from playfield.replay.common.errors import InputError

ARRAYS = {"flags": np.array([True, False]), "count": np.array(2**40), "w": np.eye(3, dtype="f4")}


@pytest.fixture
def saved(tmp_path):
    return Checkpoint.write(tmp_path / "1", {"a": 1}, Counters(updates=3), [("weights", ARRAYS)])


def test_round_trip(saved):
    opened = Checkpoint(saved.path)
    np.testing.assert_equal(opened.read("weights"), ARRAYS)
    assert (opened.manifest.config, opened.manifest.counters.updates) == ({"a": 1}, 3)


def test_a_failed_write_leaves_nothing_and_is_never_visible(saved, tmp_path):
    def files():
        yield "weights", ARRAYS
        assert not (tmp_path / "2").exists()
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        Checkpoint.write(tmp_path / "2", {}, Counters(), files())
    assert list(tmp_path.iterdir()) == [saved.path]
    saved.verify()


@pytest.mark.parametrize("file", [MANIFEST, "weights.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "flipped"])
def test_damage_is_found_and_the_file_named(saved, file, damage):
    path = saved.path / file
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        flipped = data[:-1] + bytes([data[-1] ^ 1])
        path.write_bytes({"empty": b"", "cut": data[:-9], "flipped": flipped}[damage])
    with pytest.raises(InputError, match=f"broken checkpoint: .*{file}"):
        Checkpoint(saved.path).verify()


def test_a_newer_format_is_refused(saved):
    (saved.path / MANIFEST).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer Playfield"):
        Checkpoint(saved.path)
