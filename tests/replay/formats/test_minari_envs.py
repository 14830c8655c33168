"""An imported Minari dataset holds what play in its env shows."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from minari.data_collector import EpisodeBuffer

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import DatasetFolder

from helpers import read_dataset
from minari_sources import IMPORT, minari_home, play, store  # noqa: F401

pytestmark = pytest.mark.usefixtures("minari_home")
NUMBER, PICTURE, TWO = Box(0, 9, (1,)), Box(0, 255, (40, 40, 3), np.uint8), Discrete(2)
INVADERS = "SpaceInvadersNoFrameskip-v4"
OURS = "--env=Ours-v0"


class Still(gym.Env):
    def __init__(self, space, obs, actions):
        self.observation_space, self.obs, self.action_space = space, obs, actions

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action), True, False, {}


@pytest.fixture
def register():
    """Registers `Ours-v0` for one test."""
    yield lambda entry_point, **options: gym.register("Ours-v0", entry_point, **options)
    gym.registry.pop("Ours-v0", None)


def twice(obs):
    if isinstance(obs, dict):
        return {key: twice(each) for key, each in obs.items()}
    return tuple(map(twice, obs)) if isinstance(obs, tuple) else np.stack([obs, obs])


def store_step(space, obs, actions=TWO, action=1):
    outcome = {"rewards": [float(action)], "terminations": [True], "truncations": [False]}
    buffer = EpisodeBuffer(observations=twice(obs), actions=[action], **outcome)
    store([buffer], observation_space=space, action_space=actions, jpeg_encoding=False)


def assert_play_repeats_the_data(last_frame=True):
    """Take the first episode's actions in the dataset's env, and compare all that follows."""
    header, (frames, actions, rewards, _) = (
        DatasetFolder(Path("data")).header,
        read_dataset("data")[0],
    )
    with closing(make_envs(EnvConfig(**header.env), [0])) as envs:
        steps = [envs.step(np.array([action])) for action in [0, *actions]]
    assert envs.spec.obs == header.obs
    played, count = np.concatenate([step.frame for step in steps]), len(actions) + last_frame
    np.testing.assert_array_equal(played[:count], frames[:count])
    assert [step.reward[0] for step in steps[1:]] == rewards
    assert steps[-1].terminated[0] or steps[-1].truncated[0]


def picture(seed, high=256):
    return np.random.default_rng(seed).integers(high, size=PICTURE.shape, dtype=np.uint8)


PAIR = {"b": np.float32([7]), "a": np.float32([1])}
BA, AB = Dict(b=NUMBER, a=NUMBER), Dict(a=NUMBER, b=NUMBER)
SPACES = {  # the env's space, the source's, and an observation
    "vectors": (BA, AB, PAIR),
    "nested": (
        Tuple([Dict(z=BA, y=Discrete(3)), NUMBER]),
        Tuple([Dict(y=Discrete(3), z=AB), NUMBER]),
        ({"z": PAIR, "y": 2}, np.float32([5])),
    ),
    "images": (
        Dict(right=PICTURE, state=BA, left=PICTURE),
        Dict(left=PICTURE, right=PICTURE, state=AB),
        {"left": picture(0), "right": picture(1), "state": PAIR},
    ),
    "bounds": (Box(0, 15, PICTURE.shape, np.uint8), PICTURE, picture(0, 16)),
    "floats": (Box(0, 255, PICTURE.shape), PICTURE, picture(0)),
    "start": (Discrete(3, start=1), Discrete(3), 2),
}


@pytest.mark.parametrize("form", SPACES)
def test_observations_are_read_by_the_envs_own_space(cli, register, form):
    ours, theirs, obs = SPACES[form]
    register(lambda: Still(ours, obs, TWO))
    store_step(theirs, obs)
    assert cli(*IMPORT, OURS)[::2] == (0, "")
    assert_play_repeats_the_data()


def test_an_action_keeps_its_value_in_a_space_with_another_start(cli, register):
    register(lambda: Still(BA, PAIR, Discrete(3, start=-1)))
    store_step(BA, PAIR, Discrete(3), action=1)
    assert cli(*IMPORT, OURS)[0] == 0 and read_dataset("data")[0][1] == [2]
    assert_play_repeats_the_data()


@pytest.mark.parametrize(
    ("ours", "actions", "theirs", "obs", "naming"),
    [
        (Dict(a=NUMBER, c=NUMBER), TWO, AB, PAIR, "entries ['a', 'c'], where the source has"),
        (Tuple([NUMBER, NUMBER]), TWO, AB, PAIR, "entries ['0', '1']"),
        (Box(0, 9, (3,)), TWO, Discrete(3), 1, "where the source has one of 3 values"),
        (MultiDiscrete([2, 3]), TWO, MultiDiscrete([3, 2]), np.ones(2, int), "among [2, 3]"),
        (Discrete(3, start=1), TWO, Discrete(3), 0, "0 is outside Discrete(3, start=1)"),
        (AB, Discrete(2, start=-1), AB, PAIR, "action outside Discrete(2, start=-1)"),
        (Box(0, 1, PICTURE.shape), TWO, PICTURE, picture(0), "has values from 0 to 255"),
        (Box(0, 255, (50, 50, 3), np.uint8), TWO, PICTURE, picture(0), "shape (50, 50, 3)"),
    ],
)
def test_a_real_mismatch_is_refused(refuses, register, ours, actions, theirs, obs, naming):
    register(lambda: Still(ours, ours.sample(), actions))
    store_step(theirs, obs)
    refuses(*IMPORT, OURS, naming=naming)


@pytest.mark.parametrize("form", ["vectors", "images", "bounds", "start"])
def test_a_dataset_with_no_env_fits_only_envs_that_lay_out_a_step_alike(cli, register, form):
    from playfield.cluster.datasets.layout import refuse_other_layout

    ours, theirs, obs = SPACES[form]
    store_step(theirs, obs)
    assert "names no env" in cli(*IMPORT)[1]
    spaces = [theirs]
    register(lambda: Still(spaces[-1], obs, TWO))
    refuse_other_layout(DatasetFolder(Path("data")), EnvConfig(env="Ours-v0"))
    spaces.append(ours)
    with pytest.raises(InputError, match="import the source again with --env Ours-v0"):
        refuse_other_layout(DatasetFolder(Path("data")), EnvConfig(env="Ours-v0"))


def test_a_shorter_limit_is_kept_and_a_wrapper_that_only_watches_is_ignored(cli):
    play(wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=5)))
    assert cli(*IMPORT)[0] == 0
    assert_play_repeats_the_data()


def invaders(steps=70, **options):
    options = {"repeat_action_probability": 0.0, "max_episode_steps": steps} | options
    return gym.make("ALE/SpaceInvaders-v5", **options)


def preprocessed(steps=70, **options):
    game = invaders(steps * options.get("frame_skip", 4), frameskip=1)
    return wrappers.AtariPreprocessing(game, **{"noop_max": 0} | options)


GAMES = {
    "plain": invaders,
    "skip 3": lambda: invaders(frameskip=3),
    "grey": lambda: invaders(obs_type="grayscale"),
    "all actions": lambda: invaders(full_action_space=True),
    "preprocessed": preprocessed,
    "colour": lambda: preprocessed(grayscale_obs=False, screen_size=(64, 48), frame_skip=2),
    "stacked floats": lambda: wrappers.FrameStackObservation(preprocessed(scale_obs=True), 3),
    "resized": lambda: wrappers.ResizeObservation(invaders(), (60, 50)),
    "limit outside": lambda: wrappers.TimeLimit(preprocessed(1000), 70),
}


@pytest.mark.parametrize("form", GAMES)
def test_atari_is_played_as_the_data_saw_it(cli, form):
    play(GAMES[form](), 1, jpeg_encoding=False)
    code, stdout, stderr = cli(*IMPORT)
    assert (code, stderr) == (0, "") and "JPEG" not in stdout
    assert DatasetFolder(Path("data")).header.env["env"] == INVADERS
    # When the game beneath it is cut, AtariPreprocessing shows a stale screen.
    assert_play_repeats_the_data(form not in ("preprocessed", "colour", "stacked floats"))


def test_atari_is_played_as_the_data_saw_it_in_an_env_that_the_user_names(cli, register):
    register("ale_py.env:AtariEnv", kwargs=gym.spec(INVADERS).kwargs)
    play(invaders(), 1, jpeg_encoding=False)
    assert cli(*IMPORT, OURS)[0] == 0
    assert_play_repeats_the_data()


@pytest.mark.parametrize("options", [{"mode": 1}, {"obs_type": "ram"}], ids=["mode", "ram"])
def test_another_variant_of_a_game_needs_its_own_env(cli, refuses, register, options):
    play(invaders(**options), 1, jpeg_encoding=False)
    refuses(*IMPORT, naming="give an --env")
    refuses(*IMPORT, f"--env={INVADERS}", naming=INVADERS)
    register("ale_py.env:AtariEnv", kwargs=gym.spec(INVADERS).kwargs | options)
    assert cli(*IMPORT, OURS)[0] == 0
    assert_play_repeats_the_data()


def test_wrappers_that_no_setting_imitates_need_an_env_that_has_them(cli, refuses, register):
    def make():
        return wrappers.GrayscaleObservation(invaders())

    play(make(), 1, jpeg_encoding=False)
    refuses(*IMPORT, naming="under GrayscaleObservation")
    register(make)
    assert cli(*IMPORT, OURS)[0] == 0
    assert_play_repeats_the_data()


def test_data_from_a_factorys_game_is_played_under_its_own_wrappers(cli, register):
    register(f"{__name__}:preprocessed")
    play(gym.make("Ours-v0"), 1, jpeg_encoding=False)
    assert cli(*IMPORT, OURS)[::2] == (0, "")
    assert_play_repeats_the_data()


def test_no_op_starts_clipped_rewards_and_jpeg_are_reported(cli):
    play(wrappers.ClipReward(preprocessed(5, noop_max=20), -1, 1), 1)
    assert "JPEG, which is lossy" in cli(*IMPORT)[1]
    header = DatasetFolder(Path("data")).header
    assert header.clipped_rewards and header.protocol["max_noops"] == 20


@pytest.mark.parametrize(
    ("make", "flags", "naming"),
    [
        (lambda: invaders(3), ["--env=ALE/SpaceInvaders-v5"], "other rules than the source's"),
        (lambda: invaders(3), ["--env=PongNoFrameskip-v4"], "other rules than the source's"),
        (lambda: invaders(3, frameskip=(2, 5)), [], "frame skip from [2, 5]"),
        (lambda: preprocessed(3, terminal_on_life_loss=True), [], "'terminal_on_life_loss': True"),
    ],
)
def test_atari_data_that_play_cannot_match_is_refused(refuses, make, flags, naming):
    play(make(), 1)
    refuses(*IMPORT, *flags, naming=naming)
