import numpy as np
import pytest

from playfield.cluster.backends.inline import InlineHandle
from playfield.replay.common.errors import PlayfieldError
from playfield.replay.prioritized.shard import PrioritizedShard, ReplaySettings
from playfield.replay.prioritized.table import PrioritizedReader

from helpers import all_items, make_actor, one_view

SPEC = one_view((1,), 1)


def two_shards(batch_size, batches_per_call):
    """Masses 1 and 9 after alpha. The first holds rewards 1, 2, 4, 8; the second 1 and 2."""
    shards = [PrioritizedShard(ReplaySettings(16, 1, 1, 0.5, alpha=0.5), i) for i in range(2)]
    for shard, rows, weights in zip(shards, (5, 3), ([0.1, 0.2, 0.3, 0.4], [3, 6]), strict=True):
        make_actor("Terminates-v0", [shard]).collect(rows, 0, None)
        shard.update(all_items(shard, SPEC)["key"], np.square(weights, dtype=float))
    return shards, PrioritizedReader(
        [InlineHandle(shard) for shard in shards], 0, batch_size, batches_per_call
    )


def join(batches, name):
    return np.concatenate([batch.columns[name] for batch in batches])


def test_draws_follow_global_probability_and_weights_undo_it():
    _, reader = two_shards(1000, 50)
    batches = reader.take(200)
    assert join(batches, "shard").mean() == pytest.approx(0.9, abs=0.003)
    probability = join(batches, "probability")
    assert np.unique(probability.round(9)).tolist() == [0.01, 0.02, 0.03, 0.04, 0.3, 0.6]
    uniform_mean = (1 + 2 + 4 + 8 + 1 + 2) / 6
    weighted = np.average(join(batches, "reward"), weights=1 / probability)
    assert weighted == pytest.approx(uniform_mean, rel=0.02)


def test_every_batch_mixes_the_shards_and_decodes_its_own_frames():
    _, reader = two_shards(200, 8)
    for packed in reader.take(20):
        assert 0.8 < packed.columns["shard"].mean() < 0.98
        batch = packed.decode(SPEC)
        obs, next_obs = (SPEC.unpack(batch[name])["obs"] for name in ("obs", "next_obs"))
        assert np.array_equal(batch["reward"], 2 ** obs.ravel())
        assert np.array_equal(next_obs, obs + 1)


def test_weights_stay_exact_when_a_mass_is_out_of_date():
    shards, reader = two_shards(100_000, 1)
    reader.take(1)
    shards[0].update(np.arange(4), np.full(4, 100.0))
    for batch in reader.take(3):
        weighted = np.average(batch.columns["reward"], weights=1 / batch.columns["probability"])
        assert weighted == pytest.approx(3, rel=0.03)
    assert batch.columns["shard"].mean() == pytest.approx(9 / 49, abs=0.01)


def test_priorities_go_home_and_the_highest_goes_everywhere():
    shards, reader = two_shards(500, 2)
    batches = reader.take(2)
    reader.update(batches, np.where(join(batches, "shard") == 0, 4.0, 100.0))
    assert [shard.status().mass for shard in shards] == [4 * 2, 2 * 10]
    assert [shard.snapshot()[0]()["max_priority"] for shard in shards] == [100, 100]


def test_an_empty_table_is_an_error_and_not_a_wait():
    shard = PrioritizedShard(ReplaySettings(16, 1, 1, 0.5, 1), 0)
    with pytest.raises(PlayfieldError, match="nothing to learn from"):
        PrioritizedReader([InlineHandle(shard)], 0, 4, 1).take(1)
