import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from playfield.actors.config import EnvConfig
from playfield.replay.common.errors import InputError, PlayfieldError
from playfield.replay.datasets import dataset as datasets
from playfield.replay.datasets.dataset import DatasetFolder
from playfield.replay.datasets.episode import Episode, regroup

from helpers import ROOT, one_view, played_dataset, random_dataset, read_dataset

LARGE = one_view((3, 210, 210), 2)  # 16 rows to a group
SMALL = one_view((2,), 1)
OLD_DATASETS = sorted(each.parent for each in ROOT.glob("tests/formats/*-1/**/dataset.json"))


@pytest.mark.parametrize("last_frames", [True, False])
def test_episodes_come_back_exactly_around_the_size_of_a_row_group(tmp_path, last_frames):
    expected = random_dataset(tmp_path, LARGE, [1, 14, 15, 16, 17, 32], last_frames=last_frames)
    np.testing.assert_equal(read_dataset(tmp_path), expected)
    (entries,) = DatasetFolder(tmp_path).index().values()
    assert [entry.groups for entry in entries] == [1, 1, 1, 2, 2, 3]
    assert [entry.total_reward for entry in entries] == pytest.approx([sum(e[2]) for e in expected])


def test_many_episodes_are_split_into_parts_and_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "_PART_STEPS", 200)
    expected = random_dataset(tmp_path, SMALL, np.random.default_rng(0).integers(1, 120, 40))
    np.testing.assert_equal(read_dataset(tmp_path), expected)
    assert len(DatasetFolder(tmp_path).parts()) > 5


def test_any_parquet_reader_sees_a_row_for_each_frame(tmp_path):
    (frames, actions, rewards, terminated), _ = random_dataset(tmp_path, SMALL, [2, 1])
    table = pq.read_table(tmp_path / "episodes").to_pydict()
    assert table.pop("episode") == [0, 0, 0, 1, 1]
    assert {name: column[:3] for name, column in table.items()} == {
        "frame": [frame.tobytes() for frame in frames],
        "action": [*actions, None],
        "reward": [*rewards, None],
        "terminated": [False, terminated, None],
        "truncated": [False, not terminated, None],
    }


def test_regroup_keeps_the_rows():
    rng = np.random.default_rng(0)
    for _ in range(200):
        rows, size = np.arange(rng.integers(40)), rng.integers(1, 12)
        pieces = np.split(rows, np.sort(rng.integers(len(rows) + 1, size=5)))
        expected = [rows[start : start + size] for start in range(0, len(rows), size)]
        np.testing.assert_equal(list(regroup(pieces, size)), expected)


def test_a_writer_killed_in_mid_part_loses_only_that_part(tmp_path):
    expected = random_dataset(tmp_path, SMALL, [3, 4])
    program = """
import os, sys, pathlib, numpy as np
from playfield.replay.datasets.dataset import DatasetFolder, Episode
def episodes():
    yield Episode(np.zeros(2, int), np.zeros(2), True, lambda: [np.zeros((3, 8), "u1")])
    os.kill(os.getpid(), 9)
DatasetFolder(pathlib.Path(sys.argv[1])).add(episodes())
"""
    killed = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL and len(os.listdir(tmp_path / "episodes")) == 2
    np.testing.assert_equal(read_dataset(tmp_path), expected)


def test_a_full_disk_is_named_and_leaves_the_dataset_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    expected = random_dataset(tmp_path, SMALL, [3])
    monkeypatch.setattr(os, "fsync", full)
    episode = Episode(np.zeros(1, int), np.zeros(1), True, lambda: [np.zeros((2, 8), "u1")])
    with pytest.raises(PlayfieldError, match=r"cannot write .*parquet.*No space"):
        DatasetFolder(tmp_path).add([episode])
    np.testing.assert_equal(read_dataset(tmp_path), expected)
    assert len(os.listdir(tmp_path / "episodes")) == 1


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_part_is_named(tmp_path, damage):
    random_dataset(tmp_path, LARGE, [3])
    (part,) = DatasetFolder(tmp_path).parts()
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 1
    part.write_bytes({"cut": data[:-100], "flipped": data, "empty": b""}[damage])
    with pytest.raises(InputError, match=part.name):
        read_dataset(tmp_path)


def test_a_header_saved_by_an_editor_and_a_file_managers_litter_change_nothing(tmp_path):
    expected, header = random_dataset(tmp_path, SMALL, [3]), tmp_path / "dataset.json"
    header.write_bytes(b"\xef\xbb\xbf" + header.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "episodes" / "._0001.parquet").write_text("Mac OS X")
    np.testing.assert_equal(read_dataset(tmp_path), expected)


@pytest.mark.parametrize(
    ("change", "naming"),
    [({"format_version": 3, "obs": 0}, "needs a newer"), ({"num_actions": 0}, "num_actions")],
)
def test_a_bad_header_is_named(refuses, change, naming):
    random_dataset("data", SMALL, [3])
    header = Path("data/dataset.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | change))
    refuses("inspect", "data", naming=naming)
    refuses("inspect", "absent", naming="absent is not a dataset")


def test_inspect(cli):
    expected = random_dataset("data", SMALL, [3, 9, 20])
    header = Path("data/dataset.json")
    header.write_text(header.read_text().replace('"test"', r'"[red]\u001b[2J"'))
    facts = json.loads(cli("inspect", "data", "--json")[1])
    assert (facts["episodes"], facts["steps"], facts["lengths"]) == (3, 32, [3, 9, 20])
    assert facts["returns"] == pytest.approx([sum(each[2]) for each in expected])
    code, text, _ = cli("inspect", "data", "--plot=returns.PNG")
    assert code == 0 and "3 episodes, 32 steps" in text and r"Source: [red]\x1b[2J" in text
    assert sum(int(line.split()[3]) for line in text.splitlines() if " to " in line) == 3
    assert Path("returns.PNG").read_bytes().startswith(b"\x89PNG")
    random_dataset("empty", SMALL, [])
    assert cli("inspect", "empty")[1].startswith("empty: 0 episodes, 0 steps\n")


def test_format_2_still_opens():
    dataset = DatasetFolder(ROOT / "tests" / "formats" / "dataset-2")
    dataset.verify()
    whole, cut = dataset.episodes(dataset.index())
    assert (whole.lives_lost, whole.terminated, whole.unfinished) == ([1], True, False)
    assert (cut.lives_lost, cut.terminated, cut.unfinished) == (None, False, True)
    depth = dataset.header.obs.unpack(np.concatenate(list(whole.frames())))["depth"]
    assert depth[:, 0, 5, 5].tolist() == pytest.approx([0, 0.001, 0.002, 0.003])
    assert (whole.actions.tolist(), dataset.header.recorded_by) == ([0, 1, 0], "/runs/first")


def test_format_1_still_opens():
    """Three games of the Counting env, whose frames spell out (env, episode, step)."""
    path = ROOT / "tests" / "formats" / "dataset-1"
    header, episodes = DatasetFolder(path).header, read_dataset(path)
    assert (EnvConfig(**header.env).env, header.num_actions) == ("fixtures:Counting-v0", 3)
    assert [each[1:] for each in episodes] == [
        ([2], [3.0], False),
        ([2, 1, 2, 0, 2], [-2.0, -3.0, 2.0, -2.0, 2.0], False),
        (
            [2, 1, 2, 2, 2, 1, 0, 2, 0, 1, 2, 1],
            [-3.0, -3.0, -3.0, -3.0, -3.0, -1.0, 1.0, -2.0, 0.0, -2.0, -1.0, -2.0],
            True,
        ),
    ]
    for frames, actions, *_ in episodes:
        assert frames.view(np.int32)[:, 2].tolist() == list(range(len(actions) + 1))


def test_any_changed_byte_of_a_part_is_found(tmp_path):
    random_dataset(tmp_path, SMALL, [2, 1])
    dataset = DatasetFolder(tmp_path)
    (part,) = dataset.parts()
    whole = part.read_bytes()
    dataset.verify()
    for place, byte in enumerate(whole):
        part.write_bytes(whole[:place] + bytes([byte ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises(InputError, match=part.name):
            dataset.verify()


def test_a_recorded_part_has_its_checksums(tmp_path):
    dataset = DatasetFolder(played_dataset(tmp_path, "CartPole-v1", 2))
    dataset.verify()
    (part,) = dataset.parts()
    part.write_bytes(b"Q" + part.read_bytes()[1:])
    with pytest.raises(InputError, match="do not match their checksum"):
        dataset.verify()


@pytest.mark.parametrize("command", [("inspect",), ("export", "rllib", "--out=out")])
def test_a_changed_footer_is_refused_by_all_that_read_it(refuses, command):
    random_dataset("data", SMALL, [3])
    (part,) = DatasetFolder(Path("data")).parts()
    part.write_bytes(part.read_bytes().replace(b'"steps":3', b'"steps":2'))
    refuses(*command, "data", naming=part.name)


@pytest.mark.parametrize("path", OLD_DATASETS, ids=lambda path: str(path.relative_to(ROOT)))
def test_datasets_of_release_0_1_0_pass(path):
    DatasetFolder(path).verify()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"steps":12', b'"steps":11'),
        (b'"total_reward":-2', b'"total_reward":-3'),
        (b'"score":-2', b'"score":-3'),
        (b'"score"', b'"scorf"'),
        (b'"terminated":true,"first_group":0', b'"terminated":true,"first_group":1'),
        (b"\x28\xb5\x2f\xfd", b"\x28\xb5\x2f\xfc"),  # the start of each page's data
    ],
)
def test_a_part_of_release_0_1_0_is_checked_against_its_rows(cli, refuses, old, new):
    shutil.copytree(ROOT / "tests" / "formats" / "dataset-1", "data")
    part = next(
        each for each in DatasetFolder(Path("data")).parts() if b'"steps":12' in each.read_bytes()
    )
    assert old in part.read_bytes()
    part.write_bytes(part.read_bytes().replace(old, new))
    refuses("export", "rllib", "data", "--out=out", naming=part.name)


def views(*shapes, stack=1, **kind):
    listed = [{"name": "obs", "shape": shape, **kind} for shape in shapes]
    return {"obs": {"views": listed, "stack": stack}}


@pytest.mark.parametrize("old", [False, True], ids=["new", "0.1.0"])
@pytest.mark.parametrize(
    "change",
    [
        views(),
        views([]),
        views([-2]),
        views([1, 2]),
        views([1], [1]),
        views([2], stack=0),
        views([2], binary=True),
        views([3]),
        views([1, 10**9, 10**9]),
        {"num_actions": 1},
        {"format_version": 0},
    ],
    ids=str,
)
def test_a_header_that_does_not_describe_its_parts_is_named(refuses, change, old):
    if old:
        shutil.copytree(ROOT / "tests" / "formats" / "dataset-1", "data")
    else:
        random_dataset("data", SMALL, [30])
    header = Path("data/dataset.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | change))
    refuses("export", "minari", "data", "--out=out-v0", naming="data/dataset.json")


def test_a_header_cannot_claim_last_frames_that_were_not_kept(tmp_path):
    random_dataset(tmp_path, SMALL, [3], last_frames=False)
    dataset = DatasetFolder(tmp_path)
    dataset.verify()
    dataset.header.last_frames = True
    with pytest.raises(InputError, match=r"dataset\.json does not match .* no last frame"):
        dataset.verify()
