"""The Atari protocol: one description, which both ways of running the emulator follow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from playfield.actors.config import ATARI_SETTINGS, EnvConfig
from playfield.actors.envs.interfaces import Rules

_USUAL_FRAME_LIMIT = 108_000  # that every id is registered with; `max_episode_steps` replaces it
_SHORTEST_COUNTER = 10_000  # smaller drops are penalties in some games


@dataclass(frozen=True)
class AtariProtocol:
    """How the emulator is stepped."""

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
        wrappers already do, such as repeating actions or starting at random, is not done twice."""
        own = options.get("frameskip", 1)
        own = own if isinstance(own, int) else 4  # a range, as in `Pong-v4`
        # An id with no frame skip leaves that to the protocol.
        skip = own if repeats > 1 else config.frame_skip or (own if own > 1 else 4)
        max_noops = 30 if config.max_noops is None else config.max_noops
        limit = options.get("max_num_frames_per_episode")
        variant = {name: options[name] for name in ("mode", "difficulty") if options.get(name)}
        return cls(
            frame_skip=skip,
            max_pool=skip > 1 and config.max_pool is not False,
            max_noops=0 if random_start else max_noops,
            fire_on_reset=config.fire_on_reset,
            all_actions=config.all_actions or options.get("full_action_space", False),
            sticky_actions=options.get("repeat_action_probability", 0.25),
            frame_limit=None if limit == _USUAL_FRAME_LIMIT else limit,
            repeats=repeats,
            variant=variant | ({"wrappers": list(wrappers)} if wrappers else {}),
        )

    def rules(self, config: EnvConfig) -> Rules:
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


def unwrapped_reward(reward: float, score: float) -> float:
    """Return the points that were really won, in a game that has reached `score`.

    ALE pays the change of the counter on the screen. When that rolls over, the change is a little
    short of minus a power of ten. Skiing's large penalties come with a negative score.
    """
    if score < 0 or reward > -0.75 * _SHORTEST_COUNTER:
        return reward
    counter = 10 ** math.ceil(math.log10(-reward))
    return reward + counter if 0 < reward + counter < counter / 4 else reward
