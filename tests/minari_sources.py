"""Small Minari datasets, written by the real library."""

import json
import warnings
from pathlib import Path

import minari
import pytest
from minari.data_collector import EpisodeBuffer

IMPORT = ("import", "minari", "games/played-v0", "--out=data")
DATA = Path("store/games/played-v0/data")


@pytest.fixture
def minari_home(cli, monkeypatch, tmp_path):
    (tmp_path / "store").mkdir()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))


def store(buffers, env=None, **options):
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and much else
        minari.create_dataset_from_buffers("games/played-v0", buffers, env, **options)


def play(env, episodes=2, **options):
    """Store random games with Minari, and return them."""
    buffers = []
    env.action_space.seed(0)
    for seed in range(episodes):
        seen, steps = [env.reset(seed=seed)[0]], []
        while not steps or not any(steps[-1][2:]):
            obs, *outcome, _ = env.step(action := env.action_space.sample())
            seen.append(obs)
            steps.append((action, *outcome))
        names = "actions", "rewards", "terminations", "truncations"
        columns = dict(zip(names, map(list, zip(*steps, strict=True)), strict=True))
        buffers.append(EpisodeBuffer(observations=seen, **columns))
    store(buffers, env, **options)
    return buffers


def edit_metadata(change, folder=DATA):
    """Apply `change` to the dictionary in metadata.json."""
    file = Path(folder, "metadata.json")
    change(metadata := json.loads(file.read_text()))
    file.write_text(json.dumps(metadata))
