import gc
import pickle
import sys
import weakref

import numpy as np
import pytest

from playfield.cluster.backends.inline import InlineHandle
from playfield.replay.prioritized import shard as prioritized
from playfield.replay.prioritized.shard import MIN_PRIORITY, PrioritizedShard, ReplaySettings

from fixtures import SIDE, Counting
from helpers import all_items, make_actor, one_view

VECTOR = one_view((1,), 1)


def make_shard(capacity=64, stack=1, n_step=3, alpha=1.0, incarnation=0, **options):
    settings = ReplaySettings(capacity, stack, n_step, 0.5, alpha, **options)
    return PrioritizedShard(settings, 0, incarnation)


def filled(rows=5, **options):
    shard = make_shard(**options)
    actor = make_actor("Terminates-v0", [shard])
    actor.collect(rows, 0, None)
    return shard, actor


def retire(actor):
    """The newest row waits for the next segment, so the step to it is lost with the actor."""
    for env in actor._players[0].envs._envs:
        del env.unwrapped.steps[-1:]


def check_against_the_log(items, stack, n_step):
    """Compare each item with the transition that the env's own log gives; return their names."""
    names = []
    for i, obs in enumerate(items["obs"]):
        env, episode, t = Counting.read(obs[-1])
        steps = Counting.LOG[env, episode][t : t + n_step]
        for rebuilt, at in ((obs, t), (items["next_obs"][i], t + len(steps))):
            frames = [Counting.frame(env, episode, max(0, at - k)) for k in reversed(range(stack))]
            assert np.array_equal(rebuilt[:, 0], frames)
        assert items["action"][i] == steps[0][0]
        assert items["reward"][i] == sum(0.5**k * step[1] for k, step in enumerate(steps))
        assert items["discount"][i] == (0 if steps[-1][2] else 0.5 ** len(steps))
        names.append((env, episode, t))
    return names


@pytest.mark.parametrize("length", [1, 2, 3, 5, 10])
@pytest.mark.parametrize(
    ("env", "discounts"),
    [
        ("Terminates-v0", [1 / 8, 0, 0, 0]),
        ("EndsBothWays-v0", [1 / 8, 0, 0, 0]),
        ("Truncates-v0", [1 / 8, 1 / 8, 1 / 4, 1 / 2]),
    ],
)
def test_three_step_returns_for_every_segment_length(env, discounts, length):
    shard = make_shard()
    actor = make_actor(env, [shard])
    for _ in range(-(-5 // length)):
        actor.collect(length, 0, None)
    items = all_items(shard, VECTOR)
    # 1 + 2/2 + 4/4, 2 + 4/2 + 8/4, 4 + 8/2, 8
    assert items["reward"][:4].tolist() == [3, 6, 8, 8]
    assert items["discount"][:4].tolist() == discounts
    assert items["next_obs"][:4].ravel().tolist() == [3, 4, 4, 4]  # 4 is the true last frame


@pytest.mark.parametrize("seed", range(12))
def test_random_operations_against_the_envs_own_log(seed):
    """Rings wrap, actors restart mid-episode, and one actor may stall for a whole lap."""
    rng = np.random.default_rng(seed)
    stack, n_step = int(rng.choice([1, 2, 4, 6])), int(rng.choice([1, 2, 3, 9]))
    spec = one_view((1, SIDE, SIDE), stack)
    shards = [make_shard(int(rng.integers(70, 150)), stack, n_step) for _ in range(2)]
    seen = {}

    def start(index, incarnation):
        streams = range(3 * index, 3 * index + 3)
        options = {"frame_size": SIDE, "frame_stack": stack}
        return make_actor("Counting-v0", shards, streams, 9, incarnation, **options)

    Counting.LOG.clear()
    actors = [start(index, 0) for index in range(3)]
    checked = 0
    for turn in range(1, 60):
        index = rng.choice(3, p=[0.6, 0.3, 0.1])
        if rng.random() < 0.15:
            retire(actors[index])
            actors[index] = start(index, turn)
        actors[index].collect(int(rng.integers(1, 20)), 0, None)
        policy = actors[index]._players[0].policy
        seen |= {Counting.read(obs[-1]): obs for batch in policy.seen for obs in batch}
        policy.seen.clear()
        for shard in shards:
            if shard.status().items:
                items = all_items(shard, spec)
                names = check_against_the_log(items, stack, n_step)
                assert len(set(names)) == len(names)
                assert np.array_equal(items["obs"], [seen[name] for name in names])
                checked += len(names)
    assert checked > 2000


def test_every_step_becomes_one_item_across_restarts():
    shard, steps = make_shard(5000, stack=4), 0
    Counting.LOG.clear()
    for incarnation in range(6):
        actor = make_actor("Counting-v0", [shard], range(4), None, incarnation, frame_size=SIDE)
        steps += sum(actor.collect(length, 0, None).steps for length in (7, 1, 11))
        retire(actor)
    # The first row of one more incarnation is no step, and closes the episodes left open.
    actor = make_actor("Counting-v0", [shard], range(4), None, 6, frame_size=SIDE)
    actor.collect(1, 0, None)
    retire(actor)
    names = check_against_the_log(all_items(shard, one_view((1, SIDE, SIDE), 4)), 4, 3)
    assert len(set(names)) == steps == sum(map(len, Counting.LOG.values()))


def test_a_new_shard_takes_no_item_whose_stack_it_lacks():
    old, new = make_shard(stack=4), make_shard(stack=4, incarnation=1)
    actor = make_actor("Terminates-v0", [old], frame_stack=4)
    actor.collect(2, 0, None)
    actor.use_shards([InlineHandle(new)])
    actor.collect(8, 0, None)
    assert all_items(new, one_view((1,), 4))["obs"][:, -1, 0].tolist() == [0, 1, 2, 3]


def test_late_priorities_are_dropped_and_counted():
    shard, actor = filled(capacity=10)
    keys = all_items(shard, VECTOR)["key"]
    actor.collect(10, 0, None)
    shard.update(keys, np.full(4, 0.5))
    assert (shard.status().dropped_priorities, shard.status().mass) == (4, 8)

    restarted, _ = filled(capacity=10, incarnation=1)
    restarted.update(keys, np.full(4, 0.5))
    assert (restarted.status().dropped_priorities, restarted.status().mass) == (4, 4)


def test_priorities_are_floored_and_raised_to_alpha_once_and_new_items_get_the_highest():
    shard, actor = filled(alpha=0.5)
    shard.update(all_items(shard, VECTOR)["key"], np.array([0, 4, 9, 16.0]))
    before = MIN_PRIORITY**0.5 + 2 + 3 + 4
    assert shard.status().mass == pytest.approx(before)
    actor.collect(5, 0, None)
    assert shard.status().mass == pytest.approx(before + 4 * 4)


def test_nan_priority_is_refused():
    shard, _ = filled()
    with pytest.raises(ValueError, match="finite"):
        shard.update(all_items(shard, VECTOR)["key"], np.array([2, np.nan, 2, 2]))
    assert shard.status().mass == 4


def test_actors_values_give_first_priorities():
    shard = make_shard(actor_priorities=True)
    make_actor("Truncates-v0", [shard]).collect(5, 0, None)
    # q_taken is t and q_best is 10 t, so the errors are |return + discount * 10 (t+n) - t|.
    errors = [3 + 30 / 8 - 0, 6 + 40 / 8 - 1, 8 + 40 / 4 - 2, 8 + 40 / 2 - 3]
    assert shard.snapshot()[0]()["weight"].tolist() == [*errors, 0]


def test_keeps_no_view_of_a_message():
    class Message(bytearray):
        """Stands for a buffer in the object store."""

    messages = []

    class Wire:
        def __init__(self, shard):
            self.shard = shard

        def __getattr__(self, method):
            def call(*args):
                buffers = []
                data = pickle.dumps(args, 5, buffer_callback=buffers.append)
                buffers = [Message(buffer.raw()) for buffer in buffers]
                messages.extend(map(weakref.ref, buffers))
                getattr(self.shard, method)(*pickle.loads(data, buffers=buffers))

            return call

    shard, loaded = make_shard(), make_shard()
    make_actor("Terminates-v0", [Wire(shard)], range(2)).collect(7, 0, None)
    Wire(shard).update(np.arange(3), np.ones(3))
    Wire(loaded).load_piece(shard.snapshot()[0](), shard._ring.capacity, 1)
    gc.collect()
    assert len(messages) > 10
    assert not any(message() for message in messages)


def test_a_wrapped_ring_is_saved_and_loaded_whole(monkeypatch):
    monkeypatch.setattr(prioritized, "PIECE_ROWS", 37)
    spec = one_view((1, SIDE, SIDE), 4)
    shard, loaded = make_shard(301, 4), make_shard(301, 4, incarnation=1)
    Counting.LOG.clear()
    actor = make_actor("Counting-v0", [shard], range(3), frame_size=SIDE)
    for _ in range(14):
        actor.collect(11, 0, None)
    before = check_against_the_log(all_items(shard, spec), 4, 3)
    for piece in range(shard.begin_save()):
        loaded.load_piece(shard.save_piece(piece), shard._ring.capacity, 1)
    assert loaded.status().mass == shard.status().mass
    loaded.finish_loading()
    retire(actor)
    after = check_against_the_log(all_items(loaded, spec), 4, 3)
    assert set(before) < set(after)  # the newest steps no longer wait

    actor = make_actor("Counting-v0", [loaded], range(3), None, 1, frame_size=SIDE)
    for _ in range(12):
        actor.collect(11, 0, None)
        assert len(check_against_the_log(all_items(loaded, spec), 4, 3)) > 150


def test_overwritten_frames_are_freed():
    shard = make_shard(160)
    actor = make_actor("Counting-v0", [shard], range(2), frame_size=SIDE)
    for _ in range(30):
        actor.collect(16, 0, None)
    assert len({id(block) for block in shard._ring.blocks[:160]}) == 160 / 8


@pytest.mark.parametrize("seed", range(8))
def test_saved_shards_merge_into_one_of_any_size_and_go_on(monkeypatch, seed):
    monkeypatch.setattr("playfield.replay.prioritized.shard.PIECE_ROWS", 37)
    rng, spec = np.random.default_rng(seed), one_view((1, SIDE, SIDE), 4)
    saved = [PrioritizedShard(ReplaySettings(100, 4, 3, 0.5, 1), 0) for _ in range(3)]
    Counting.LOG.clear()
    actor = make_actor("Counting-v0", saved, range(6), frame_size=SIDE)
    for _ in range(rng.integers(2, 14)):
        actor.collect(int(rng.integers(3, 20)), 0, None)
    before = sum(shard.status().items for shard in saved)

    capacity = int(rng.choice([150, 300, 500]))
    merged = PrioritizedShard(ReplaySettings(capacity, 4, 3, 0.5, 1), 0)
    for shard in saved:
        for piece in range(shard.begin_save()):
            merged.load_piece(shard.save_piece(piece), 100, len(saved))
        merged.finish_loading()
    retire(actor)
    kept = check_against_the_log(all_items(merged, spec), 4, 3)
    assert len(kept) >= min(before, 0.6 * capacity) - 2 * 11  # two cut blocks and their stacks

    actor = make_actor("Counting-v0", [merged], range(2), incarnation=1, frame_size=SIDE)
    for _ in range(12):
        actor.collect(11, 0, None)
        check_against_the_log(all_items(merged, spec), 4, 3)
        assert all(merged.save_piece(n)["block_ends"].size for n in range(merged.begin_save()))


def test_a_snapshot_is_of_one_moment_and_frees_overwritten_frames_as_it_is_saved(monkeypatch):
    monkeypatch.setattr("playfield.replay.prioritized.shard.PIECE_ROWS", 16)
    shard = PrioritizedShard(ReplaySettings(100, 2, 3, 0.5, 1), 0)
    actor = make_actor("Terminates-v0", [shard], range(2))
    actor.collect(70, 0, None, segments=7)
    expected = [piece() for piece in shard.snapshot()]
    assert [piece["slot"][0] for piece in expected] == [32, 48, 64, 80, 96, 0, 16]  # oldest first
    held = shard._ring.blocks[48]

    assert shard.begin_save() == 7
    actor.collect(60, 0, None, segments=6)
    shard.update(shard.sample(50)[0].columns["key"], np.full(50, 9.0))
    references = sys.getrefcount(held)
    np.testing.assert_equal([shard.save_piece(n) for n in range(3)], expected[:3])
    assert sys.getrefcount(held) == 2 < references
    np.testing.assert_equal([shard.save_piece(n) for n in range(3, 7)], expected[3:])
