"""These settings choose the env, and the protocol under which it is played."""

import json
import os
from typing import Annotated, Any

from pydantic import Field, field_validator

from playfield.actors.keywords import canonical
from playfield.actors.settings import Count, Mark, PluginSettings
from playfield.replay.common.text import without_secrets
from playfield.replay.spec import MAX_STACK

DOOM_PREFIX = "doom/"
MAX_ACTIONS = 4_096
MAX_EPISODE_STEPS = 10**7
DEFAULT_EPISODE_STEPS = 27_000
DEFAULT_FRAME_SKIP = 4
MAX_FRAME_SKIP = 64
MIN_IMAGE_SIDE = 36  # that the towers need
MAX_IMAGE_SIDE = 512

# The settings that only one kind of env has a use for. Both kinds also have `frame_skip`.
ATARI_SETTINGS: tuple[str, ...] = (
    "max_noops",
    "fire_on_reset",
    "all_actions",
    "life_loss_ends_return",
    "emulator_threads",
)
DOOM_SETTINGS = ("doom_resolution", "doom_buttons", "doom_variables", "doom_depth", "doom_labels")


def is_cfg(env: str) -> bool:
    """Return whether the env is the path of a ViZDoom scenario."""
    return env.lower().endswith(".cfg")


def runs_code(env: str) -> bool:
    """Return whether making the env imports a module or loads a scenario that its name chooses."""
    return ":" in env or is_cfg(env)


class EnvConfig(PluginSettings):
    """These settings choose the environment, and how it is played."""

    env: str = "PongNoFrameskip-v4"
    """A Gymnasium id (`module:Id` imports it first), hexagon, doom/SCENARIO, or a ViZDoom .cfg."""
    env_kwargs: Annotated[str | None, Mark.ADDED] = None
    """A JSON object of keywords for `gym.make`; for ViZDoom, keys of the scenario's .cfg."""
    wrapper: Annotated[str | None, Mark.PLUGIN, Mark.ADDED] = None
    """A Gymnasium wrapper as module:Class, or a function that takes the env and wraps it."""
    frame_size: Count = Field(84, ge=MIN_IMAGE_SIDE, le=MAX_IMAGE_SIDE)
    """Images are resized to this many pixels a side, unless they are binary."""
    frame_width: Count | None = Field(None, ge=MIN_IMAGE_SIDE, le=MAX_IMAGE_SIDE)
    """Their width, if they are not to be square."""
    grayscale: bool | None = None
    """Turn RGB images grey; auto does so on Atari and ViZDoom only."""
    image_bytes: bool = False
    """Scale images of floats or large integers to bytes, by their bounds. That takes a quarter of
    the memory, and loses any detail finer than 1/255 of the bounds."""
    frame_stack: Annotated[Count | None, Mark.INHERITED] = Field(None, ge=1, le=MAX_STACK)
    """Frames in one observation; auto is 4 for images and 1 for vectors."""
    reward_scale: float = Field(1, gt=0, le=1e9)
    """Learn from rewards multiplied by this, before any clipping. Scores stay raw."""
    clip_rewards: bool | None = None
    """Learn from rewards clipped to [-1, 1]; auto clips on Atari only. Scores stay raw."""
    max_episode_steps: Count | None = Field(None, ge=1, le=MAX_EPISODE_STEPS)
    """Episodes are truncated here, if the env has not ended them; auto is the env's own limit, or
    else 27,000."""
    frame_skip: Count | None = Field(None, ge=1, le=MAX_FRAME_SKIP)
    """Atari and ViZDoom: emulator frames in one step; auto is 4, unless the env has its own."""
    max_pool: bool | None = None
    """Atari: see the brighter of a step's last two frames; auto does, if a step has two."""
    max_noops: Count | None = Field(None, ge=0, le=1000)
    """Atari: an episode starts with a random number of no-op frames, up to this; auto is 30."""
    fire_on_reset: bool = False
    """Atari: press FIRE at the start of an episode."""
    all_actions: bool = False
    """Atari: all 18 actions, and not only those that the game uses."""
    life_loss_ends_return: bool = True
    """Atari: learn as if a lost life ended the episode, which itself goes on."""
    emulator_threads: Count = Field(1, ge=1, le=256)
    """Atari: threads that step one actor's envs. More help if the actors leave a core idle."""
    doom_resolution: Annotated[str, Mark.WORD] = "160x120"
    """ViZDoom: the size that the engine draws at."""
    doom_buttons: Count = Field(1, ge=1, le=8)
    """ViZDoom: the most buttons that one action presses together."""
    doom_variables: Annotated[str | None, Mark.WORD] = None
    """ViZDoom: the game variables to observe, with commas between; auto is those of the .cfg."""
    doom_depth: bool = False
    """ViZDoom: observe the depth buffer too."""
    doom_labels: bool = False
    """ViZDoom: observe the buffer of object labels too."""

    @field_validator("env")
    @classmethod
    def _anchor_path(cls, env: str) -> str:
        """Make a path absolute, since workers, `resume` and `eval` may run in another folder."""
        return os.path.abspath(os.path.expanduser(env)) if is_cfg(env) else env

    @field_validator("env_kwargs", mode="before")
    @classmethod
    def _as_one_string(cls, given: Any) -> str | None:
        text = None if given is None else canonical(given)
        if text and without_secrets(text) != text:
            raise ValueError(
                "has a URI with a password, a key or a token, which a run never stores; have the "
                "env read that from an environment variable"
            )
        keywords = json.loads(text or "{}")
        if keywords.get("render_mode", "rgb_array") != "rgb_array":
            raise ValueError('render_mode may only be "rgb_array"; for a window, use eval --watch')
        limit = keywords.get("max_episode_steps", -1)  # which tells Gymnasium to set no limit
        if type(limit) is not int or not (limit == -1 or 1 <= limit <= MAX_EPISODE_STEPS):
            raise ValueError(f"max_episode_steps should be from 1 to {MAX_EPISODE_STEPS:,}, or -1")
        return text

    @property
    def keywords(self) -> dict[str, Any]:
        """Return `env_kwargs` as a new dict, which an env is free to change."""
        return dict(json.loads(self.env_kwargs or "{}"))

    @property
    def frame_shape(self) -> tuple[int, int]:
        """Return the height and the width that images are resized to."""
        return self.frame_size, self.frame_width or self.frame_size

    @property
    def frames_per_step(self) -> int:
        """Return the frame skip in an emulator that has none of its own."""
        return self.frame_skip or DEFAULT_FRAME_SKIP

    def step_limit(self, *own_limits: int | None) -> int:
        """Return the most steps of an episode, in an env that may have limits of its own."""
        limits = [limit for limit in (self.max_episode_steps, *own_limits) if limit]
        return min(*limits, MAX_EPISODE_STEPS) if limits else DEFAULT_EPISODE_STEPS

    @property
    def is_doom(self) -> bool:
        """Return whether the env is a ViZDoom scenario."""
        return self.env.lower().startswith(DOOM_PREFIX) or is_cfg(self.env)


ENV_SETTINGS = frozenset(EnvConfig.model_fields) - {"code"}
