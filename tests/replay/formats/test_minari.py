"""Both ways, against the real library."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from minari.data_collector import EpisodeBuffer

from playfield.replay.datasets.dataset import DatasetFolder, Header
from playfield.replay.datasets.episode import Episode
from playfield.replay.spec import ObsSpec, View

from helpers import ROOT, one_view, random_dataset, read_dataset
from minari_sources import DATA, IMPORT, edit_metadata, minari_home, play, store  # noqa: F401

pytestmark = pytest.mark.usefixtures("minari_home")
VIEWS = (View("rgb", (3, 40, 40)), View("a/bits", (1, 37, 41), True), View("numbers", (5,)))


@pytest.mark.parametrize("last_frames", [True, False])
@pytest.mark.parametrize("obs", [one_view((1, 84, 84), 4), ObsSpec(VIEWS, 2)], ids=["one", "three"])
def test_minari_loads_an_export_losslessly_and_it_comes_back_exactly(cli, obs, last_frames):
    expected = random_dataset("data", obs, [1, 5, 270], last_frames=last_frames)
    assert cli("export", "minari", "data", "--out=store/mine-v0")[0] == 0
    loaded = minari.load_dataset("mine-v0")
    assert (loaded.total_episodes, loaded.total_steps) == (3, 276)
    assert "mine-v0" in minari.list_local_datasets()
    for episode, (frames, actions, rewards, terminated) in zip(loaded, expected, strict=True):
        arrays, seen = obs.unpack(frames), episode.observations
        first = seen["rgb"] if len(obs.views) > 1 else seen[..., None]
        assert len(first) == len(actions) + 1
        np.testing.assert_array_equal(
            first[: len(frames)].transpose(0, 3, 1, 2), next(iter(arrays.values()))
        )
        opening = {k: each[0] for k, each in seen.items()} if len(obs.views) > 1 else seen[0]
        assert opening in loaded.observation_space
        assert (episode.actions.tolist(), episode.rewards.tolist()) == (actions, rewards)
        assert (episode.terminations.sum(), episode.truncations.sum()) == (
            terminated,
            not terminated,
        )
        assert episode.terminations[-1] or episode.truncations[-1]
    assert cli("import", "minari", "store/mine-v0", "--out=back")[0] == 0
    np.testing.assert_equal(read_dataset("back"), expected)
    assert DatasetFolder(Path("back")).header == DatasetFolder(Path("data")).header


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_dataset_of_minaris_comes_with_its_env(cli, data_format):
    buffers = play(gym.make("CartPole-v1"), data_format=data_format)
    assert cli(*IMPORT)[0] == 0
    for (frames, *rest), played in zip(read_dataset("data"), buffers, strict=True):
        np.testing.assert_array_equal(frames.view("f4"), played.observations)
        assert rest == [played.actions, played.rewards, True]
    assert DatasetFolder(Path("data")).header.env["env"] == "CartPole-v1"


def test_an_env_that_played_by_other_rules_is_not_claimed(cli, refuses):
    play(gym.make("CartPole-v1", sutton_barto_reward=True))
    refuses(*IMPORT, "--env=Acrobot-v1", naming="Acrobot-v1 has views (6,) and 3 actions")
    assert "names no env" in cli(*IMPORT)[1] and DatasetFolder(Path("data")).header.env is None


def test_an_env_that_cannot_be_made_here_does_not_stop_the_import(cli, monkeypatch):
    play(gym.make("CartPole-v1"))
    monkeypatch.delattr("gymnasium.envs.classic_control.cartpole.CartPoleEnv")
    assert "names no env" in cli(*IMPORT)[1] and len(read_dataset("data")) == 2


@pytest.mark.parametrize("fault", ["cut", "no spaces", "short", "action", "empty", "continuous"])
def test_a_bad_source_is_named_and_nothing_is_left(refuses, fault):
    env = gym.make("Pendulum-v1" if fault == "continuous" else "CartPole-v1")
    play(env, 0 if fault == "empty" else 2)
    data = Path("store/games/played-v0/data")
    main, metadata = data / "main_data.hdf5", data / "metadata.json"
    if fault == "cut":
        main.write_bytes(main.read_bytes()[:5000])
    elif fault == "no spaces":
        metadata.write_text(json.dumps({"env_spec": json.loads(metadata.read_text())["env_spec"]}))
    elif fault in ("short", "action"):
        with h5py.File(main, "a") as file:
            file["episode_1/actions"][0] = 2 * (fault == "action")
            file["episode_1/observations"].resize(
                len(file["episode_1/actions"]) + (fault == "action"), 0
            )
    naming = {
        "cut": "main_data.hdf5",
        "no spaces": "metadata.json does not give its spaces",
        "short": "episode 1 of",
        "action": "action outside Discrete(2)",
        "empty": "played-v0 has no whole episode",
        "continuous": "only Discrete actions",
    }
    refuses(*IMPORT, naming=naming[fault])


def test_bad_names(refuses):
    random_dataset("ours", one_view((2,), 1), [3])
    refuses("export", "minari", "ours", "--out=pong", naming="a name such as pong-v0")
    refuses("export", "minari", "ours", "--out=ours", naming="already in use")
    refuses(*IMPORT, naming="is not a Minari dataset")


def test_a_round_trip_keeps_float_images_and_all_that_is_known_of_an_episode(cli):
    obs = ObsSpec(
        (View("depth", (1, 40, 40), floats=True), View("heat", (2, 36, 36), False, True)), 1
    )
    rng = np.random.default_rng(0)
    arrays = {view.name: rng.normal(size=(4, *view.shape)).astype("f4") for view in obs.views}
    steps = np.arange(3), np.ones(3), False, lambda: [obs.pack(arrays)]
    header = Header(source="test", env=None, protocol={}, obs=obs, num_actions=3)
    DatasetFolder.create(Path("data"), header).add(
        [
            Episode(*steps, score=70, name="first", family="trial 1", lives_lost=[0, 2]),
            Episode(*steps, unfinished=True, lives_lost=[]),
            Episode(*steps),
        ]
    )
    assert cli("export", "minari", "data", "--out=store/mine-v0")[0] == 0
    loaded = minari.load_dataset("mine-v0")
    assert {
        key: each[0] for key, each in loaded[0].observations.items()
    } in loaded.observation_space
    assert cli("import", "minari", "mine-v0", "--out=back")[0] == 0
    np.testing.assert_equal(read_dataset("back"), read_dataset("data"))
    before, after = (list(DatasetFolder(Path(each)).index().values()) for each in ("data", "back"))
    assert before == after and after[0][1].unfinished


def test_the_recording_run_neither_leaves_in_an_export_nor_comes_in_by_an_import(cli):
    random_dataset("data", one_view((2,), 1), [3], recorded_by="/home/someone/run")
    assert cli("export", "minari", "data", "--out=store/mine-v0")[0] == 0
    assert "someone" not in Path("store/mine-v0/data/metadata.json").read_text()
    claim = DatasetFolder(Path("data")).header.model_dump_json()
    edit_metadata(lambda metadata: metadata.update(playfield=claim), "store/mine-v0/data")
    assert cli("import", "minari", "mine-v0", "--out=back")[0] == 0
    assert json.loads(Path("back/dataset.json").read_text())["recorded_by"] is None


def test_an_export_of_release_0_1_0_imports_unless_its_header_was_changed(cli, refuses):
    old = ROOT / "tests" / "formats" / "dataset-1"
    header = (old / "dataset.json").read_text()
    assert cli("export", "minari", old, "--out=store/old-v0")[0] == 0
    with h5py.File("store/old-v0/data/main_data.hdf5", "a") as file:
        for episode in file.values():
            episode.attrs.pop("playfield", None)
    for text, naming in (("37", "has other spaces"), ("-36", "metadata.json is broken")):
        changed = {"playfield": header.replace("    36", text)}
        edit_metadata(lambda metadata, new=changed: metadata.update(new), "store/old-v0/data")
        refuses("import", "minari", "old-v0", "--out=back", naming=naming)
    edit_metadata(lambda metadata: metadata.update(playfield=header), "store/old-v0/data")
    assert cli("import", "minari", "old-v0", "--out=back")[0] == 0
    np.testing.assert_equal(read_dataset("back"), read_dataset(old))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("jpeg", [False, True], ids=["as 0.5.2", "as 0.5.3"])
def test_images_are_read_whether_or_not_they_are_jpeg_and_no_key_says_so(cli, data_format, jpeg):
    shades = np.uint8([[200, 0, 90], [10, 250, 30]])
    seen = {"eye": np.tile(shades[:, None, None], (1, 40, 48, 1)), "hp": np.float32([[3], [4]])}
    space = Dict(eye=Box(0, 255, (40, 48, 3), np.uint8), hp=Box(0, 9, (1,)))
    ends = {"terminations": [True], "truncations": [False]}
    buffers = [EpisodeBuffer(observations=seen, actions=[1], rewards=[1.0], **ends)]
    spaces = {"observation_space": space, "action_space": Discrete(2)}
    store(buffers, **spaces, data_format=data_format, jpeg_encoding=jpeg)
    edit_metadata(lambda metadata: metadata.pop("jpeg_encoding"))
    before = {path: path.read_bytes() for path in DATA.rglob("*.*")}

    code, stdout, _ = cli(*IMPORT)
    assert code == 0 and ("JPEG, which is lossy" in stdout) == jpeg
    views = DatasetFolder(Path("data")).header.obs.unpack(read_dataset("data")[0][0])
    assert np.abs(views["eye"] - shades.astype(int)[..., None, None]).max() <= 3 * jpeg
    assert views["hp"].tolist() == [[3], [4]]
    assert {path: path.read_bytes() for path in DATA.rglob("*.*")} == before


def test_an_episode_with_no_end_is_unfinished_in_a_source_that_marks_ends(cli):
    steps = {"observations": np.zeros((2, 1), "f4"), "actions": [0], "rewards": [1.0]}
    buffers = [EpisodeBuffer(**steps, terminations=[end], truncations=[False]) for end in (1, 0)]
    store(buffers, observation_space=Box(0, 1, (1,)), action_space=Discrete(2))
    assert cli(*IMPORT)[0] == 0
    (entries,) = DatasetFolder(Path("data")).index().values()
    assert [entry.unfinished for entry in entries] == [False, True]


@pytest.mark.parametrize("place", ["id", "entry_point", "additional_wrappers"])
@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Pong-v5"])
def test_no_code_runs_that_a_source_names(cli, env, place):
    play(gym.make(env, max_episode_steps=2), 1)
    Path("theirs.py").write_text("open('ran', 'w')")
    sys.path.append(str(Path.cwd()))
    wrapper = {"name": "AtariPreprocessing", "entry_point": "theirs:Wrapper", "kwargs": {}}
    named = {place: [wrapper] if place == "additional_wrappers" else "theirs:Env-v0"}

    def name_code(metadata):
        metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | named)

    edit_metadata(name_code)
    assert cli(*IMPORT)[0] in (0, 2) and not Path("ran").exists()
    assert not Path("data").exists() or "theirs" not in Path("data/dataset.json").read_text()


def test_a_source_cannot_pull_in_another_file(refuses):
    play(gym.make("CartPole-v1"), 1)
    with h5py.File(DATA / "main_data.hdf5", "a") as file, h5py.File("private.h5", "w") as other:
        other["numbers"] = file["episode_0/observations"][()]
        del file["episode_0/observations"]
        file["episode_0/observations"] = h5py.ExternalLink(Path("private.h5").resolve(), "numbers")
    refuses(*IMPORT, naming="should itself hold episode_0/observations")
