"""The library's `Dataset`, against the naive list of the episodes that were written."""

import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from playfield.replay.common.errors import InputError
from playfield.replay.datasets import batches, parts
from playfield.replay.datasets.reader import Dataset
from playfield.replay.frames import FrameStack
from playfield.replay.spec import ObsSpec, View

from helpers import ROOT, one_view, played_dataset, random_dataset

IMAGE = one_view((2, 4, 4), 3)
SEVERAL = ObsSpec((View("grid", (1, 3, 5), binary=True), View("state", (3,))), stack=2)
LENGTHS = [1, 2, 15, 16, 17, 33, 150, 5, 64]


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(parts, "_MOST_ROWS", 16)


def expected_steps(spec, written):
    """Return each step as a batch should have it, by its reward, which no other step shares."""
    steps = {}
    for frames, actions, rewards, terminated in written:
        stack = FrameStack(spec, 1)
        for t, reward in enumerate(rewards):
            is_last = t == len(rewards) - 1
            steps[np.float32(reward)] = {
                "obs": spec.to_observation(stack.push(frames[t, None], np.array([t == 0]))[0]),
                "action": actions[t],
                "reward": np.float32(reward),
                "terminated": is_last and terminated,
                "truncated": is_last and not terminated,
                "is_first": t == 0,
                "mask": True,
                "return_to_go": sum(rewards[t:]),
                "timestep": t,
            }
    assert len(steps) == sum(len(actions) for _, actions, *_ in written)
    return steps


def pick(batch, index):
    if isinstance(batch, dict):
        return {name: pick(each, index) for name, each in batch.items()}
    return batch[index]


def rewards_in(found):
    return np.concatenate([batch["reward"][batch["mask"]] for batch in found]).tolist()


@pytest.mark.parametrize("last_frames", [True, False])
def test_episodes_come_back_unpacked(tmp_path, last_frames):
    written = random_dataset(tmp_path, IMAGE, LENGTHS, last_frames=last_frames)
    data = Dataset(str(tmp_path))
    for episode, (frames, actions, rewards, terminated) in zip(data, written, strict=True):
        frames = frames if last_frames else np.concatenate([frames, frames[-1:]])
        np.testing.assert_array_equal(
            episode.observations, frames.reshape(len(actions) + 1, 2, 4, 4), strict=True
        )
        np.testing.assert_array_equal(episode.actions, np.int64(actions), strict=True)
        np.testing.assert_array_equal(episode.rewards, np.float32(rewards), strict=True)
        assert (episode.terminated, episode.truncated) == (terminated, not terminated)
        assert episode.score == pytest.approx(sum(rewards))
        assert all(array.flags.writeable for array in episode[:3])
    assert (data.lengths.tolist(), data.total_steps) == (LENGTHS, sum(LENGTHS))
    assert data.returns == pytest.approx([sum(each[2]) for each in written])


def test_several_views_come_by_name(tmp_path):
    ((frames, *_),) = random_dataset(tmp_path, SEVERAL, [20])
    data = Dataset(tmp_path)
    arrays = SEVERAL.unpack(frames)
    np.testing.assert_equal(data[0].observations, arrays | {"grid": 255 * arrays["grid"]})
    assert data.view_shapes == {"grid": (1, 3, 5), "state": (3,)}
    assert data.observation_shapes == {"grid": (2, 3, 5), "state": (6,)}


def test_it_is_indexed_as_a_list_is(tmp_path):
    random_dataset(tmp_path, IMAGE, [3, 4, 5])
    data = Dataset(tmp_path)
    assert [len(data[index].actions) for index in (-1, -3, np.int64(1))] == [5, 3, 4]
    assert [len(episode.actions) for episode in data[1:]] == [4, 5]
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"no episode {index} in a dataset of 3"):
            data[index]
    with pytest.raises(TypeError):
        data[1.0]


def test_a_recording_tells_its_facts_from_a_uri_and_from_another_folder(tmp_path, monkeypatch):
    path = played_dataset(tmp_path / "cart", "CartPole-v1", 2)
    monkeypatch.chdir(tmp_path)
    relative = Dataset("cart")
    monkeypatch.chdir(path)
    for data in (relative, Dataset(path.as_uri())):
        assert (len(data), data.env, data.num_actions, data.frame_stack) == (2, "CartPole-v1", 2, 1)
        assert data[1].observations.shape == (data.lengths[1] + 1, 4)
        assert f"env='CartPole-v1', episodes=2, total_steps={data.total_steps}," in repr(data)


def test_stored_formats_open():
    data = Dataset(ROOT / "tests" / "formats" / "dataset-2")
    assert [each.unfinished for each in data] == data.unfinished.tolist() == [False, True]
    old = Dataset(ROOT / "tests" / "formats" / "dataset-1")
    assert sorted(rewards_in(old.batches(2, 3))) == sorted(r for each in old for r in each.rewards)


def test_an_empty_dataset_has_no_batch(tmp_path):
    random_dataset(tmp_path, IMAGE, [])
    data = Dataset(tmp_path)
    assert (len(data), data.total_steps, data.env, list(data.batches(4))) == (0, 0, None, [])


@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_loader_takes_it(tmp_path, workers):
    random_dataset(tmp_path, SEVERAL, [5, 5, 5])
    data = pickle.loads(pickle.dumps(Dataset(tmp_path)))  # as a spawned worker gets it
    pair, single = DataLoader(data, batch_size=2, num_workers=workers)
    assert pair.observations["grid"].shape == (2, 6, 1, 3, 5)
    assert torch.equal(single.actions[0], torch.from_numpy(data[2].actions))


def test_it_does_not_import_torch():
    program = "import sys, playfield.replay.datasets.reader; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("spec", [IMAGE, SEVERAL], ids=["image", "several"])
@pytest.mark.parametrize("window", [1, 4, 16, 200])
def test_a_pass_has_each_step_once_as_an_agent_saw_it(tmp_path, monkeypatch, spec, window):
    monkeypatch.setattr(batches, "_POOL_WINDOWS", 10)
    monkeypatch.setattr(batches, "_SHARE_WINDOWS", 40)
    written = random_dataset(tmp_path, spec, LENGTHS, last_frames=window != 4)
    steps = expected_steps(spec, written)
    for batch in Dataset(tmp_path).batches(4, window, seed=window):
        mask = batch["mask"]
        assert mask.shape[1] == window and mask[:, 0].all()
        assert (np.diff(batch["timestep"])[mask[:, 1:]] == 1).all()
        for row, t in np.argwhere(mask):
            found = pick(batch, (row, t))
            expected = steps.pop(found["reward"])
            assert found.pop("return_to_go") == pytest.approx(expected.pop("return_to_go"))
            np.testing.assert_equal(found, expected)
        padding = pick(batch, ~mask)
        obs = padding.pop("obs")
        views = obs.values() if isinstance(obs, dict) else [obs]
        assert not any(array.any() for array in (*views, *padding.values()))
    assert not steps


def test_the_seed_decides_the_order_and_episodes_are_mixed(tmp_path):
    written = random_dataset(tmp_path, IMAGE, [100] * 8)
    data = Dataset(tmp_path)
    first, again, other = (rewards_in(data.batches(16, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    owner = {float(np.float32(r)): number for number, each in enumerate(written) for r in each[2]}
    assert len({owner[reward] for reward in first[:16]}) > 4


def test_episodes_can_be_chosen_and_a_short_batch_dropped(tmp_path):
    random_dataset(tmp_path, IMAGE, [3, 4, 7])
    data = Dataset(tmp_path)
    wanted = sorted([*data[0].rewards, *data[2].rewards])
    for episodes in ([0, -1], range(0, 3, 2), data.lengths != 4):
        assert sorted(rewards_in(data.batches(4, episodes=episodes))) == wanted
    assert list(data.batches(4, episodes=[])) == []
    assert [len(batch["mask"]) for batch in data.batches(4)] == [4, 4, 4, 2]
    assert [len(batch["mask"]) for batch in data.batches(4, drop_last=True)] == [4, 4, 4]


def test_a_pass_reads_only_a_little_ahead_and_can_be_left(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_POOL_BYTES", 50 * IMAGE.stack * IMAGE.frame_bytes)
    random_dataset(tmp_path, IMAGE, [200] * 10)
    data = Dataset(tmp_path)
    reads, read = [], parts.Part.steps
    monkeypatch.setattr(parts.Part, "steps", lambda *given: reads.append(1) or read(*given))
    threads = threading.active_count()
    next(data.batches(4))
    assert 0 < len(reads) < 10  # of the 100 that a whole pass takes
    assert threading.active_count() <= threads


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"window": 0},
        {"window": "10"},
        {"seed": -1},
        {"seed": None},
        {"episodes": [2]},
        {"episodes": [0.5]},
        {"episodes": [True]},
        {"episodes": 1},
    ],
    ids=str,
)
def test_bad_arguments_are_refused_before_any_batch_is_asked_for(tmp_path, options):
    random_dataset(tmp_path, IMAGE, [3, 4])
    with pytest.raises(InputError, match=next(iter(options))):
        Dataset(tmp_path).batches(**{"batch_size": 2} | options)


def test_what_is_no_dataset_is_named(tmp_path):
    with pytest.raises(InputError, match="absent is not a dataset"):
        Dataset(tmp_path / "absent")
    with pytest.raises(InputError, match="path = None"):
        Dataset(None)


@pytest.mark.parametrize("damage", ["part", "header"])
def test_damage_is_named_on_opening_or_else_on_reading(tmp_path, damage):
    random_dataset(tmp_path, one_view((1, 64, 64), 1), [3])
    (part,) = (tmp_path / "episodes").iterdir()
    if damage == "part":
        stored = bytearray(part.read_bytes())
        stored[len(stored) // 2] ^= 1
        part.write_bytes(stored)
    else:
        header = json.loads((tmp_path / "dataset.json").read_text())
        header["obs"]["views"][0]["shape"] = [1, 32, 64]
        (tmp_path / "dataset.json").write_text(json.dumps(header))
    with pytest.raises(InputError, match=part.name):
        Dataset(tmp_path)
    data = Dataset(tmp_path, verify=False)
    with pytest.raises(InputError, match=part.name):
        data[0]
    with pytest.raises(InputError, match=part.name):
        list(data.batches(1))
