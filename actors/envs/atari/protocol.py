"""The Atari protocol is described once, and every way of running the emulator follows it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from ale_py import Action

from playfield.actors.config import ATARI_SETTINGS, DEFAULT_FRAME_SKIP, MAX_FRAME_SKIP, EnvConfig
from playfield.actors.envs.interfaces import Rules
from playfield.replay.common.errors import InputError

_DEFAULT_MAX_NOOPS = 30
_ALE_STICKY_ACTIONS = 0.25  # of an AtariEnv that is not told otherwise
_USUAL_FRAME_LIMIT = 108_000  # that every id is registered with; `max_episode_steps` replaces it
_SHORTEST_COUNTER = 10_000  # smaller drops are penalties in some games


@dataclass(frozen=True)
class AtariProtocol:
    """The protocol says how the emulator is stepped."""

    frame_skip: int
    max_pool: bool
    max_noops: int
    fire_on_reset: bool
    all_actions: bool
    sticky_actions: float
    frame_limit: int | None
    repeats: int = 1  # the times that the env's own wrappers repeat each action
    variant: dict[str, Any] = field(default_factory=dict)  # a mode, a difficulty, wrappers

    @classmethod
    def of(
        cls,
        config: EnvConfig,
        options: Mapping[str, Any],
        repeats: int = 1,
        random_start: bool = False,
        wrappers: tuple[str, ...] = (),
    ) -> Self:
        """Settle the protocol for an AtariEnv that was made with these `options`. What its
        wrappers already do, such as repeating actions or starting at random, is not done twice.
        An option that the user's `env_kwargs` gave comes before a setting."""
        keywords = config.keywords
        skip = _frame_skip(config, options, repeats)
        max_noops = _DEFAULT_MAX_NOOPS if config.max_noops is None else config.max_noops
        limit = options.get("max_num_frames_per_episode")
        if limit == _USUAL_FRAME_LIMIT and "max_num_frames_per_episode" not in keywords:
            limit = None
        all_actions = options.get("full_action_space", False)
        if "full_action_space" not in keywords:
            all_actions = all_actions or config.all_actions
        variant = {name: options[name] for name in ("mode", "difficulty") if options.get(name)}
        if wrappers:
            variant["wrappers"] = list(wrappers)
        return cls(
            frame_skip=skip,
            max_pool=skip > 1 and config.max_pool is not False,
            max_noops=0 if random_start else max_noops,
            fire_on_reset=config.fire_on_reset,
            all_actions=all_actions,
            sticky_actions=options.get("repeat_action_probability", _ALE_STICKY_ACTIONS),
            frame_limit=limit,
            repeats=repeats,
            variant=variant,
        )

    def opening_actions(
        self, noops: np.random.RandomState, action_set: Sequence[Action]
    ) -> list[Action]:
        """Return an action for each frame before the agent's first step."""
        # This is the draw that ALE's vector env makes from the same Mersenne Twister.
        draw = int(noops.randint(2**32, dtype=np.uint32))
        frames = (draw * self.max_noops) >> 32
        if self.fire_on_reset and Action.FIRE in action_set:
            return [Action.FIRE] + [Action.NOOP] * (frames - 1)
        return [Action.NOOP] * frames

    def rules(self, config: EnvConfig) -> Rules:
        """Return the settings in force, and what runs and datasets record of this protocol."""
        frames = self.frame_skip * self.repeats
        shared = {"frame_skip": frames, "max_noops": self.max_noops}
        settings = config.model_dump(include=set(ATARI_SETTINGS)) | shared
        settings |= {"max_pool": self.max_pool, "all_actions": self.all_actions}
        protocol: dict[str, Any] = {"sticky_actions": self.sticky_actions, **shared}
        protocol |= {"fire_on_reset": self.fire_on_reset, **self.variant}
        if self.frame_skip > 1 and not self.max_pool:
            protocol["max_pool"] = False
        steps = math.ceil(self.frame_limit / frames) if self.frame_limit else None
        return Rules(settings, protocol, steps, grayscale=True, is_atari=True)


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuse values for ale-py's env that the emulator would misread, or that we cannot follow."""

    def refuse(name: str, expected: str) -> InputError:
        return InputError(f"env_kwargs has {name} = {keywords[name]!r}; {expected}")

    if "game" in keywords:
        raise refuse("game", "choose the game with --env")
    for name, most in (("frameskip", MAX_FRAME_SKIP), ("max_num_frames_per_episode", 2**31 - 1)):
        count = keywords.get(name, 1)
        if type(count) is not int or not 1 <= count <= most:
            raise refuse(name, f"give a whole number from 1 to {most:,}")
    sticky = keywords.get("repeat_action_probability", 0)
    if type(sticky) not in (int, float) or not 0 <= sticky <= 1:
        raise refuse("repeat_action_probability", "give a number from 0 to 1")
    for name in ("full_action_space", "continuous", "sound_obs"):
        if type(keywords.get(name, False)) is not bool:
            raise refuse(name, "give true or false")
    for name in ("mode", "difficulty"):
        if type(keywords.get(name)) not in (int, type(None)):
            raise refuse(name, "give a whole number")


def _frame_skip(config: EnvConfig, options: Mapping[str, Any], repeats: int) -> int:
    """Return the frames in one step of the emulator, beneath any wrappers."""
    own = options.get("frameskip", 1)
    if not isinstance(own, int):  # a range, as in `Pong-v4`
        own = DEFAULT_FRAME_SKIP
    if repeats > 1 or "frameskip" in config.keywords:
        return own
    if config.frame_skip:
        return config.frame_skip
    return own if own > 1 else DEFAULT_FRAME_SKIP  # an id with none leaves it to the protocol


def unwrapped_reward(reward: float, score: float) -> float:
    """Return the points that were really won, in an episode that has reached `score`.

    ALE pays the change of the counter on the screen. When that rolls over, the change is a little
    short of minus a power of ten. Skiing's large penalties come with a negative score.
    """
    if score < 0 or reward > -0.75 * _SHORTEST_COUNTER:
        return reward
    counter = 10 ** math.ceil(math.log10(-reward))
    return reward + counter if 0 < reward + counter < counter / 4 else reward
