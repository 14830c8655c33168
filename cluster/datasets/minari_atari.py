"""The settings under which Playfield's Atari protocol shows what a Minari dataset holds."""

import math
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from playfield.actors.config import MAX_EPISODE_STEPS
from playfield.actors.envs.atari import vector as atari
from playfield.cluster.datasets.minari_wrappers import Wrapper, are_alike, wrappers_of
from playfield.replay.common.errors import InputError

# Where AtariEnv is, and where it was before ale-py 0.9.
_ENTRY_POINTS = atari.ENTRY_POINT, "shimmy.atari_env:AtariEnv", "ale_py.env.gym:AtariEnv"
_FULL_ACTION_SET = 18
_DEFAULT_EPISODE_FRAMES = 108_000


@dataclass(frozen=True)
class Game:
    """A game is described by an AtariEnv's arguments, and the wrappers around it."""

    options: dict[str, Any]
    wrappers: list[Wrapper]

    @property
    def rules(self) -> dict[str, Any]:
        """Return what an id fixes, and no setting can change."""
        return {
            "game": self.options.get("game"),
            "sticky_actions": self.options.get("repeat_action_probability", 0.25),
            "mode": self.options.get("mode") or None,
            "difficulty": self.options.get("difficulty") or None,
        }

    @property
    def frame_skip(self) -> Any:
        """Return a number, or the range that each step's is drawn from."""
        return self.options.get("frameskip", 4)

    @property
    def shows_screen(self) -> bool:
        """Return whether it observes the screen and nothing else."""
        return self.options.get("obs_type") != "ram" and not self.options.get("sound_obs")


@dataclass
class Recipe:
    """A recipe says how to play as the source did, and how to get screens from its data."""

    settings: dict[str, Any] = field(default_factory=dict)
    takes_screens: bool = False  # otherwise the observations are those of the env's own wrappers
    stacked: bool = False
    scaled: bool = False
    clipped_rewards: bool = False

    def screen_space(self, stored: gym.Space[Any]) -> gym.Space[Any]:
        """Return the space of one screen, given that of the source's observations."""
        assert stored.shape is not None
        shape = stored.shape[1:] if self.stacked else stored.shape
        return gym.spaces.Box(0, 255, shape, np.uint8)

    def screen(self, obs: np.ndarray) -> np.ndarray:
        """Return the newest screen in one of the source's observations, from 0 to 255."""
        newest = obs[-1] if self.stacked else obs
        return (newest * 255).round() if self.scaled else newest


def game_played(played: Registration | None) -> Game | None:
    """Return the game of a source's spec, or None unless that names an AtariEnv."""
    if played is None or played.entry_point not in _ENTRY_POINTS:
        return None
    return Game(played.kwargs, wrappers_of(played))


def game_behind(env: str) -> Game:
    """Make an Atari env that is registered here, since a factory's spec hides its arguments."""
    with closing(gym.make(env.rpartition(":")[2], disable_env_checker=True)) as made:
        game: Any = made.unwrapped
        return Game(game._ezpickle_kwargs, wrappers_of(made.spec))


def id_like(game: Game) -> str:
    """Return a plain id with the same rules and the same kind of observation."""
    ids = [
        name
        for name, entry in gym.registry.items()
        if atari.fits_vector_env(entry) and Game(entry.kwargs, []).rules == game.rules
    ]
    if not ids or not game.shows_screen:
        raise InputError(
            f"no plain Atari id plays as the source did, with {game.options}; give an --env that "
            "is registered with those arguments"
        )
    return max(ids, key=lambda name: (name.startswith("ALE/"), "NoFrameskip" in name))


def recipe_for(env: str, ours: Game, theirs: Game, num_actions: int) -> Recipe:
    """Find how `env` plays as the source did, or raise an InputError that says why it cannot."""
    if ours.rules != theirs.rules:
        raise InputError(f"{env} has other rules than the source's, {theirs.rules}")
    if not isinstance(theirs.frame_skip, int):
        raise InputError(
            f"the source drew each step's frame skip from {theirs.frame_skip}, but {env} is "
            "played with a fixed one"
        )
    # An AtariEnv shows the last frame of a step alone, and starts every episode alike.
    recipe = Recipe({"frame_skip": theirs.frame_skip, "max_pool": False, "max_noops": 0})
    if theirs.options.get("full_action_space") and num_actions == _FULL_ACTION_SET:
        recipe.settings["all_actions"] = True
    if ours.wrappers:
        if not are_alike(ours.wrappers, theirs.wrappers) or ours.frame_skip != theirs.frame_skip:
            raise InputError(
                f"{env} has other wrappers or another frame skip than the source, which has "
                f"{_listed(theirs.wrappers)} and a frame skip of {theirs.frame_skip}"
            )
        return recipe
    obs_type = theirs.options.get("obs_type", "rgb")
    recipe.takes_screens = theirs.shows_screen and ours.shows_screen
    for place, wrapper in enumerate(theirs.wrappers):
        is_innermost = place == 0
        if not recipe.takes_screens or not _imitate(wrapper, is_innermost, obs_type, recipe):
            raise InputError(
                f"{env} cannot play as the source did under {_listed([wrapper])}; give an --env "
                "that is registered with the same wrappers"
            )
    return recipe


def _imitate(wrapper: Wrapper, is_innermost: bool, obs_type: str, recipe: Recipe) -> bool:
    """Add the settings that do what the wrapper did, and return whether there are any."""
    options = wrapper.options
    settings = recipe.settings
    if not wrapper.is_gymnasiums:
        return False
    if wrapper.name == "AtariPreprocessing" and is_innermost:
        skip = options.get("frame_skip", 4)
        size = options.get("screen_size", 84)
        width, height = size if isinstance(size, list) else (size, size)
        settings["frame_skip"] *= skip
        settings["max_pool"] = skip > 1
        settings["max_noops"] = options.get("noop_max", 30)
        settings |= _size(height, width)
        settings["grayscale"] = options.get("grayscale_obs", True)
        recipe.scaled = options.get("scale_obs", False)
        return not options.get("terminal_on_life_loss")  # its episodes end at each lost life
    if wrapper.name == "ResizeObservation" and is_innermost:
        settings |= {"grayscale": obs_type == "grayscale", **_size(*options["shape"])}
        return True
    if wrapper.name in ("FrameStackObservation", "FrameStack") and not recipe.stacked:
        settings["frame_stack"] = options.get("stack_size") or options["num_stack"]
        recipe.stacked = True
        return True
    if wrapper.name == "ClipReward" and options == {"min_reward": -1, "max_reward": 1}:
        recipe.clipped_rewards = True
        return True
    return False


def step_limit(game: Game, own_limit: int | None, frames_per_step: int, longest: int) -> int:
    """Return the steps at which the source's episodes were cut. Its `longest` has so many."""
    frames = game.options.get("max_num_frames_per_episode") or _DEFAULT_EPISODE_FRAMES
    steps = math.ceil(frames / frames_per_step)
    if own_limit:
        # A spec does not say whether its limit lay beneath the wrappers that repeat actions.
        beneath = math.ceil(own_limit * game.frame_skip / frames_per_step)
        steps = min(steps, beneath if longest <= beneath else own_limit)
    return int(min(max(steps, longest), MAX_EPISODE_STEPS))


def _size(height: int, width: int) -> dict[str, int | None]:
    return {"frame_size": height, "frame_width": None if width == height else width}


def _listed(wrappers: list[Wrapper]) -> str:
    return ", ".join(f"{each.name} {each.options}" for each in wrappers) or "no wrapper"
