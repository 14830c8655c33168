import numpy as np
import pytest

from playfield.cluster.backends.inline import InlineHandle
from playfield.replay.queue import QueueShard, QueueTable, Unroll
from playfield.replay.table import ReaderContext

from fixtures import SIDE, Counting
from helpers import first_view, make_queue_actor, one_view


@pytest.mark.parametrize("seed", range(12))
def test_random_rollouts_against_the_envs_own_log(seed):
    """Requests of any length arrive in any order, and every step is trained on exactly once."""
    rng = np.random.default_rng(seed)
    stack, steps, per_update = (int(rng.choice(each)) for each in ([1, 2, 4, 6], [1, 3, 8], [1, 3]))
    table, shard = QueueTable(steps, 0.5, per_update), InlineHandle(QueueShard())
    spec, options = one_view((1, SIDE, SIDE), stack), {"frame_size": SIDE, "frame_stack": stack}
    Counting.LOG.clear()
    actors = [
        make_queue_actor("Counting-v0", table, shard, range(i, i + 2), **options) for i in (0, 2)
    ]
    next_sequence = np.sort(rng.choice(np.arange(1, 30), 12, replace=False))
    for sequence, count in rng.permutation(
        np.c_[[0, *next_sequence], np.diff([0, *next_sequence, 30])]
    ).tolist():
        actors[rng.integers(2)].collect(count * steps, 0, None, sequence)

    names = []
    for packed in table.reader(ReaderContext(spec, 0, [shard])).take(30 // per_update):
        batch = packed.decode(spec)
        obs = first_view(spec, batch["obs"])
        assert obs.shape[:2] == (steps + 1, 2 * per_update)
        for t, n in np.ndindex(steps + 1, 2 * per_update):
            env, episode, age = name = Counting.read(obs[t, n, -1])
            frames = [Counting.frame(env, episode, max(0, age - k)) for k in reversed(range(stack))]
            assert np.array_equal(obs[t, n, :, 0], frames)
            if t < steps and batch["mask"][t, n]:
                assert Counting.read(obs[t + 1, n, -1]) == (env, episode, age + 1)
                step = tuple(batch[column][t, n] for column in ("action", "reward", "discount"))
                action, reward, terminated = Counting.LOG[env, episode][age]
                assert step == (action, reward, 0 if terminated else 0.5)
                assert batch["is_first"][t, n] == (age == 0)
                assert batch["q_taken"][t, n] == obs[t, n, -1, 0, 0, 0]
                names.append(name)
    assert len(set(names)) == len(names) == sum(map(len, Counting.LOG.values()))


def test_a_sequence_number_that_arrives_twice_counts_once_and_no_view_is_kept():
    shard, sent = QueueShard(), [np.array([value]) for value in range(4)]
    for sequence, array in zip((1, 0, 1), sent, strict=False):
        shard.add(sequence, [Unroll({"x": array}, [])])
    taken = [unroll.columns["x"] for unroll in shard.take(0, 2)]
    assert taken == [1, 2] and not np.shares_memory(taken[0], sent[1])
    shard.add(1, [Unroll({"x": sent[3]}, [])])
    assert not shard._waiting
