from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import DatasetFolder, Selection
from playfield.replay.datasets.episode import Episode
from playfield.replay.datasets.tables import groups
from playfield.replay.datasets.tables.groups import GroupTable
from playfield.replay.table import ReaderContext

from helpers import one_view, random_dataset

OBS, LENGTHS = one_view((2,), 3), [1, 40, 2, 9, 17, 8, 30]


def reader_of(table, path, **context):
    return table.reader(ReaderContext(OBS, 0, dataset=path, **context))


def steps_of(batches):
    return [
        (group.trajectory.number, step)
        for batch in batches
        for group in batch.groups
        for step in group.steps.tolist()
    ]


@pytest.mark.parametrize("last_frames", [True, False])
def test_every_column_is_what_the_episode_holds(tmp_path, last_frames):
    expected = random_dataset(tmp_path, OBS, LENGTHS, last_frames=last_frames)
    for packed in reader_of(GroupTable(Selection(), 8, 3, 4, 5), tmp_path).take(12):
        batch = packed.decode(OBS)
        for g, group in enumerate(packed.groups):
            frames, actions, rewards, terminated = expected[batch["episode"][g]]
            assert batch["mask"][g].tolist() == [s < len(group.steps) for s in range(8)]
            for s, t in enumerate(group.steps):
                later = min(t + 5, len(actions))
                for name, end in (("obs", t), ("next_obs", later)):
                    seen = np.arange(end - 3, end + 1).clip(0, len(frames) - 1)
                    np.testing.assert_equal(batch[name][g, s], frames[seen])
                assert batch["rewards"][g, s] == pytest.approx([*rewards[t:], *[0] * 5][:5])
                assert (batch["action"][g, s], batch["reach"][g, s]) == (actions[t], later - t)
                assert batch["not_terminated"][g, s] == (later < len(actions) or not terminated)
                assert batch["late"][g, s] == (t >= len(actions) / 2)


@pytest.mark.parametrize("pool_bytes", [1, 900, 10**9])
@pytest.mark.parametrize("learners", [1, 2])
def test_each_epoch_has_each_step_once_in_any_memory(tmp_path, monkeypatch, pool_bytes, learners):
    monkeypatch.setattr(groups, "_POOL_BYTES", pool_bytes)
    random_dataset(tmp_path, OBS, LENGTHS)
    table, seen = GroupTable(Selection(), 8, learners, 3, 1), Counter()
    for rank in range(learners):
        per_epoch = sum(-(-steps // 8) for steps in LENGTHS[rank::learners])
        reader = reader_of(table, tmp_path, rank=rank, learners=learners)
        seen.update(steps_of(reader.take(3 * per_epoch)))
    assert seen == {(n, t): 3 for n, steps in enumerate(LENGTHS) for t in range(steps)}


def test_groups_span_their_episode_and_held_out_ones_stay_apart(tmp_path):
    random_dataset(tmp_path, OBS, [200] * 6)
    reader = reader_of(GroupTable(Selection(hold_out_every=3), 20, 2, 3, 1), tmp_path)
    batches = list(reader.take(40))
    assert min(np.ptp(group.steps) for batch in batches for group in batch.groups) > 100
    assert {number for number, _ in steps_of(batches)} == {0, 2, 3, 5}
    assert sorted(steps_of(reader.held_out())) == [(n, t) for n in (1, 4) for t in range(200)]
    listed = [(facts["episode"], facts["held_out"]) for facts, _ in reader.each_episode()]
    assert listed == [(n, n in (1, 4)) for n in range(6)]


def test_selection_takes_the_top_scores_and_keeps_families_together(tmp_path):
    random_dataset(tmp_path, OBS, [])
    one = Episode(np.zeros(1, int), np.zeros(1), True, lambda: [np.zeros((2, 8), np.uint8)])
    scores, families = [3, 9, 1, 7, 5, 8, 0, 2, 4, 6], "abbcadeefb"
    dataset = DatasetFolder(tmp_path)
    dataset.add(replace(one, score=s, family=f) for s, f in zip(scores, families, strict=True))

    def split(**settings):
        return [[each.number for each in side] for side in dataset.split(Selection(**settings))]

    assert split(hold_out_every=3) == [[0, 3, 4, 5, 8], [1, 2, 6, 7, 9]]
    assert split(top_episodes=3) == split(top_percent=30) == [[1, 3, 5], []]
    assert split(top_percent=31, hold_out_every=3) == [[3, 5], [1, 9]]
    assert split(first_episodes=4, top_percent=50) == [[1, 3], []]
    with pytest.raises(InputError, match="all held out"):
        split(top_episodes=1, hold_out_every=3)
