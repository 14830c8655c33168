import gzip
import io
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from playfield.replay.datasets.dataset import DatasetFolder
from playfield.replay.datasets.formats import dqn_replay

from helpers import read_dataset

LOGS = Path("Pong/1/replay_logs")
IMPORT = ("import", "DQN-Replay", "Pong", "--out=data")


def save(name, array, number=0, folder=LOGS):
    folder.mkdir(parents=True, exist_ok=True)
    stem, data = name if name == "add_count" else f"$store$_{name}", io.BytesIO()
    np.save(data, array)
    (path := folder / f"{stem}_ckpt.{number}.gz").write_bytes(gzip.compress(data.getvalue(), 1))
    return path


def log(lengths, capacity, added, number=0, folder=LOGS):
    """Saves a ring as Dopamine fills it, `added` rows in. Returns the whole episodes of its lap."""
    rng, rows, whole = np.random.default_rng(number), [], []
    lap = (added - 1) // capacity * capacity
    for steps in lengths:
        frames = np.repeat(rng.integers(1, 256, (steps, 84), np.uint8), 84, 1)
        actions, rewards = rng.integers(6, size=steps), rng.integers(-1, 2, steps)
        if len(rows) >= lap and len(rows) + 3 + steps <= added:
            whole.append((frames, actions.tolist(), rewards.tolist(), True))
        rows += [(0, 0, 0, 0)] * 3
        rows += zip(
            frames.reshape(-1, 84, 84), actions, rewards, np.arange(steps) == steps - 1, strict=True
        )
    ring = {"observation": np.zeros((capacity, 84, 84), np.uint8)}
    ring |= {
        n: np.zeros(capacity, t)
        for n, t in (("action", "i4"), ("reward", "f4"), ("terminal", "u1"))
    }
    for count, row in enumerate(rows[:added]):
        for array, value in zip(ring.values(), row, strict=True):
            array[count % capacity] = value
    for name, array in (ring | {"add_count": np.array(added)}).items():
        save(name, array, number, folder)
    return whole


def test_exactly_the_whole_episodes_of_each_lap_in_the_order_of_the_files(cli):
    rng, expected = np.random.default_rng(0), []
    for number, added in enumerate([30, 60, 120, 61, *rng.integers(1, 200, 26)]):
        expected += log(rng.integers(1, 20, 60), 60, added, number)
    code, text, _ = cli(*IMPORT)
    assert code == 0 and "Read 30 file(s)" in text and len(expected) > 30
    np.testing.assert_equal(read_dataset("data"), expected)
    header = DatasetFolder(Path("data")).header
    assert (header.clipped_rewards, header.last_frames, header.num_actions) == (True, False, 6)
    assert header.env["env"] == "ALE/Pong-v5"
    assert (header.protocol["sticky_actions"], header.protocol["max_noops"]) == (0.25, 0)


def test_cut_episodes_are_counted_and_the_cap_is_a_truncation(cli, monkeypatch):
    monkeypatch.setattr(dqn_replay, "MAX_EPISODE_STEPS", 10)
    log([45, 4, 10, 30], capacity=40, added=75)  # the lap opens with 8 steps and closes with 4
    assert "left out 12 steps" in cli(*IMPORT)[1]
    assert [(len(each[1]), each[3]) for each in read_dataset("data")] == [(4, True), (10, False)]


def test_frames_are_streamed(cli):
    log([6000], 6003, 6003)
    tracemalloc.start()
    try:
        (episode,) = (
            sum(len(piece) for piece in each.frames())
            for each in dqn_replay.Buffer(dqn_replay.find_files(LOGS)[0], 6).episodes(lambda _: 0)
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert episode == 6000 and peak < 6000 * 84 * 84 / 3


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


FRAMES = LOGS / "$store$_observation_ckpt.1.gz"
FAULTS = {
    "frames cut": (lambda: cut(FRAMES, 3000), FRAMES.name),
    "checksum cut": (lambda: cut(FRAMES, -4), FRAMES.name),
    "empty file": (lambda: cut(FRAMES, 0), FRAMES.name),
    "missing": ((LOGS / "add_count_ckpt.1.gz").unlink, "add_count_ckpt.1.gz"),
    "shorter": (lambda: save("reward", np.zeros(59, "f4"), 1), "reward_ckpt.1.gz has 59 rows"),
    "nan": (lambda: save("reward", np.full(60, np.nan), 1), "reward_ckpt.1.gz has a reward"),
    "other game": (lambda: save("action", np.full(60, 17), 1), "action_ckpt.1.gz has actions"),
    "pickle": (lambda: save("action", np.full(60, None), 1), "action_ckpt.1.gz holds object"),
    "other size": (lambda: save("observation", np.ones((60, 64, 64), "u1"), 1), "(60, 64, 64)"),
    "other run": (lambda: save("terminal", np.arange(60) % 7 == 6, 1), "does not match"),
    "two games": (lambda: log([9], 60, 12, folder=Path("Pong/Qbert/1/replay_logs")), "several"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_and_nothing_is_left(refuses, fault):
    for number in (0, 1):
        log([20, 20, 20], 60, 55, number)
    spoil, naming = FAULTS[fault]
    spoil()
    refuses(*IMPORT, naming=naming)


def test_sources_with_no_episode_or_no_game(cli, refuses):
    refuses(*IMPORT, naming="Pong has no $store$_observation")
    log([100], 60, 50)
    refuses(*IMPORT, naming="Pong has no whole episode")
    expected = log([9], 60, 12, folder=Path("loose"))
    loose = ("import", "dqn-replay", "loose", "--out=data")
    refuses(*loose, naming="--env")
    refuses(*loose, "--env=PongNoFrameskip-v4", naming="sticky")
    refuses("import", "dqn", "loose", "--out=data", naming="choose from dqn-replay")
    assert cli(*loose, "--env=ALE/Pong-v5")[0] == 0
    np.testing.assert_equal(read_dataset("data"), expected)
    refuses(*loose, naming="data is already in use")


def test_linked_runs_are_found_and_an_empty_target_is_filled_and_not_replaced(cli, refuses):
    expected = log([9], 60, 12, folder=Path("elsewhere/replay_logs"))
    for name in ("Pong", "Pang", "data"):
        Path(name).mkdir()
    for game in ("Pong", "Pang"):
        Path(game, "1").symlink_to(Path("elsewhere").resolve())
    refuses("import", "dqn-replay", "Pang", "--out=data", naming="the nearest is 'ALE/Pong-v5'")
    inode = Path("data").stat().st_ino
    assert cli(*IMPORT)[0] == 0 and Path("data").stat().st_ino == inode
    np.testing.assert_equal(read_dataset("data"), expected)
    assert sorted(each.name for each in Path("data").iterdir()) == ["dataset.json", "episodes"]
