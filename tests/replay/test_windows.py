"""Windows from datasets and from the episode replay, against the naive list of whole episodes."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from playfield.cluster.backends.inline import InlineHandle
from playfield.learners.dt_rwkv import relabelling as episode_replay
from playfield.learners.dt_rwkv.relabelling import EpisodeShard, Played, Relabelling
from playfield.learners.dt_rwkv.table import FinetuneTable
from playfield.replay.common.errors import InputError
from playfield.replay.datasets import parts
from playfield.replay.datasets.dataset import DatasetFolder, Selection
from playfield.replay.datasets.tables import shuffle
from playfield.replay.datasets.tables.window_table import WindowTable
from playfield.replay.datasets.tables.windows import Windows, returns_to_go
from playfield.replay.table import ReaderContext

from fixtures import Counting
from helpers import first_view, make_queue_actor, one_view, random_dataset

OBS, LENGTHS = one_view((1, 4, 4), 3), [1, 2, 15, 16, 17, 31, 32, 33, 150, 5, 5, 64]


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(parts, "_MOST_ROWS", 16)


def shuffler(path, window_steps, **options):
    expected = random_dataset(path, OBS, LENGTHS, **options)
    dataset = DatasetFolder(path)
    return shuffle.Shuffler(
        dataset.header, OBS, dataset.split(Selection())[0], window_steps
    ), expected


def steps_in(windows, expected):
    """Checks each step of the windows, and returns them as (episode, step)."""
    places = {
        frame.tobytes(): (number, t)
        for number, (frames, *_) in enumerate(expected)
        for t, frame in enumerate(frames)
    }
    batch, found = Windows(list(windows)).decode(OBS), []
    for row, t in np.argwhere(batch["mask"]):
        stack = batch["frames"][row, t : t + OBS.stack]
        number, step = places[stack[-1].tobytes()]
        frames, actions, rewards, _ = expected[number]
        assert np.array_equal(stack, frames[[max(step - back, 0) for back in (2, 1, 0)]])
        assert (batch["timestep"][row, t], batch["action"][row, t]) == (step, actions[step])
        assert batch["return_to_go"][row, t] == pytest.approx(sum(rewards[step:]), abs=1e-5)
        assert t == 0 or found[-1] == (number, step - 1)
        found.append((number, step))
    return found


EVERY_STEP = [(number, step) for number, steps in enumerate(LENGTHS) for step in range(steps)]


def test_returns_to_go():
    assert returns_to_go(np.arange(1, 6)).tolist() == [15, 14, 12, 9, 5]


@pytest.mark.parametrize("last_frames", [True, False])
@pytest.mark.parametrize("window_steps", [1, 4, 16, 200])
def test_an_epoch_has_each_step_once(tmp_path, window_steps, last_frames):
    source, expected = shuffler(tmp_path, window_steps, last_frames=last_frames)
    for seed in range(3):
        assert sorted(steps_in(source.once(seed, 4), expected)) == EVERY_STEP


def test_learners_share_out_the_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_STRETCH_WINDOWS", 1)
    monkeypatch.setattr(shuffle, "_POOL_BATCHES", 1)
    source, expected = shuffler(tmp_path, 1)
    shares = [
        steps_in(islice(source.endless(7, 1, rank, 2), len(range(rank, sum(LENGTHS), 2))), expected)
        for rank in range(2)
    ]
    assert sorted(shares[0] + shares[1]) == EVERY_STEP


def test_batches_are_mixed_and_cut_anywhere(tmp_path):
    source, expected = shuffler(tmp_path, 4)
    windows = list(islice(source.endless(0, 4), 4000))
    counts = Counter(steps_in(windows, expected))
    assert len(counts) == len(EVERY_STEP) and max(counts.values()) < 1.4 * min(counts.values())
    assert {window.start for window in windows} == set(range(150))
    assert np.mean(np.diff([window.start for window in windows]) == 4) < 0.1
    again, other = (list(islice(source.endless(seed, 4), 50)) for seed in (0, 1))
    assert (
        steps_in(windows[:50], expected) == steps_in(again, expected) != steps_in(other, expected)
    )


def test_held_out_episodes_are_never_trained_on(tmp_path):
    expected = random_dataset(tmp_path, OBS, LENGTHS)
    reader = WindowTable(Selection(10, 4), 8, 5).reader(ReaderContext(OBS, 0, dataset=tmp_path))

    def steps(batches):
        return steps_in((window for batch in batches for window in batch.windows), expected)

    assert {number for number, _ in steps(reader.take(100))} == {0, 2, 3, 4, 6, 7, 8}
    assert sorted(steps(reader.held_out())) == [each for each in EVERY_STEP if each[0] in (1, 5, 9)]
    assert steps(reader.held_out()) == steps(reader.held_out())


def test_stacked_steps_are_the_episodes_own(tmp_path):
    expected = random_dataset(tmp_path, OBS, LENGTHS)
    table = WindowTable(Selection(), 8, 5, gamma=0.5)
    for windows in table.reader(ReaderContext(OBS, 0, dataset=tmp_path)).take(40):
        batch = windows.decode(OBS)
        places = zip(np.argwhere(batch["mask"]), steps_in(windows.windows, expected), strict=True)
        for (row, t), (number, step) in places:
            frames, actions, rewards, terminated = expected[number]
            stack = frames[[max(step - back, 0) for back in (2, 1, 0)]]
            assert np.array_equal(batch["obs"][row, t], stack)
            assert batch["reward"][row, t] == pytest.approx(rewards[step])
            is_end = terminated and step == len(actions) - 1
            assert batch["discount"][row, t] == (0 if is_end else 0.5)
            assert batch["is_first"][row, t] == (step == 0)


def test_a_damaged_part_is_named(tmp_path):
    source, _ = shuffler(tmp_path, 4)
    (part,) = DatasetFolder(tmp_path).parts()
    data = bytearray(part.read_bytes())
    data[60:90] = bytes(30)
    part.write_bytes(data)
    with pytest.raises(InputError, match=part.name):
        list(source.once(0, 4))


def online(tmp_path, obs, capacity=10**6):
    """Its one offline episode has no rewards that are whole numbers."""
    random_dataset(tmp_path, obs, [9])
    table = FinetuneTable(
        capacity, WindowTable(Selection(), 8, 5, stacked=False), obs.stack, 6 / 8, Relabelling()
    )
    return table, InlineHandle(table.shard(capacity, 0, 0))


@pytest.mark.parametrize("rows", [1, 7, 32])
def test_played_episodes_get_the_returns_that_they_achieved(tmp_path, rows):
    obs = one_view((1, 36, 36), 4)
    table, shard = online(tmp_path, obs)
    actor = make_queue_actor("Counting-v0", table, shard, range(3), frame_size=36)
    for _ in range(96 // rows):
        actor.collect(rows, 0, None)
    played, stored = shard.worker.sample(9000)
    batch, counts = Windows([each.window(obs) for each in played]).decode(obs), Counter()
    for row, t in np.argwhere(batch["mask"]):
        stack = [Counting.read(f) for f in first_view(obs, batch["frames"][row, t : t + 4])]
        env, episode, step = stack[-1]
        log = Counting.LOG[env, episode]
        assert stack == [(env, episode, max(step - back, 0)) for back in (3, 2, 1, 0)]
        assert (batch["timestep"][row, t], batch["action"][row, t]) == (step, log[step][0])
        assert batch["return_to_go"][row, t] == sum(reward for _, reward, _ in log[step:])
        counts[stack[-1]] += 1
    assert len(counts) == stored > 150 and max(counts.values()) < 2 * min(counts.values())


@pytest.mark.parametrize(("capacity", "share"), [(4, 6), (8, 3)])
def test_only_finished_episodes_join_the_batches_as_they_fill_the_shard(tmp_path, capacity, share):
    obs = one_view((1,), 1)
    table, shard = online(tmp_path, obs, capacity)
    actor = make_queue_actor("FlakyAtOnce-v0", table, shard)
    context = ReaderContext(obs, 0, [shard], capacity, batches_per_call=4, dataset=tmp_path)
    reader = table.reader(context)

    def played(count):
        batches = [batch.windows for batch in reader.take(count)]
        assert {len(windows) for windows in batches} == {8}
        return [[w for w in windows if w.returns[0] % 1 == 0] for windows in batches]

    actor.collect(6, 0, None)  # a lost episode, and all but the last step of the next
    assert played(4) == [[]] * 4
    actor.collect(1, 0, None)
    played(4)  # which were asked for earlier
    batches = played(4) + played(4)
    assert [len(windows) for windows in batches] == [share] * 8
    found = {(w.start, w.returns[0]) for windows in batches for w in windows}
    assert found == {(0, 15), (1, 14), (2, 12), (3, 8)}
    assert reader.metrics() == {"replay_items": 4}


def test_a_full_shard_keeps_the_newest_and_is_saved_whole(monkeypatch):
    monkeypatch.setattr(episode_replay, "_PIECE_STEPS", 3)
    shard, loaded = (EpisodeShard(6, 1, 2, Relabelling(7, 0.5, 0.5), seed=0) for _ in range(2))
    for number, score in enumerate([5, 1, 9, 5, 5, 2]):
        shard.add([Played(0, [bytes([number]) * 3], np.full(2, number), np.full(2, score))])
    assert shard.begin_save() == 2
    for piece in range(2):
        loaded.load_piece(shard.save_piece(piece), 6, 1)
    for each in (shard, loaded):
        windows, steps = each.sample(100)
        kept = {(w.action[0], w.returns[0], *w.blocks) for w in windows if w.advantage is None}
        assert (steps, kept) == (6, {(3, 5, b"\3\3\3"), (4, 5, b"\4\4\4"), (5, 2, b"\5\5\5")})
        # Each pays its score at its second step.
        gains = np.array([2.5, 5, 2.5, 5, 1, 2])
        expected = ((gains - gains.mean()) / gains.std()).reshape(3, 2)
        asked = [w for w in windows if w.advantage is not None]
        assert 30 < len(asked) < 70
        for w in asked:
            assert (w.returns == 7).all()
            own = expected[w.action[0] - 3, w.start : w.start + len(w.action)]
            assert w.advantage == pytest.approx(own, abs=1e-4)
