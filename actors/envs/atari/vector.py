"""Atari games on ALE's C++ vector env."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec as Registration

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari.protocol import AtariProtocol, unwrapped_reward
from playfield.actors.envs.in_force import describe_env
from playfield.actors.envs.interfaces import Step
from playfield.replay.spec import ObsSpec, View

ENTRY_POINT = "ale_py.env:AtariEnv"
# An id registered with any other option (a mode, RAM observations) needs Gymnasium's own env.
OPTIONS = {
    "game",
    "repeat_action_probability",
    "full_action_space",
    "frameskip",
    "max_num_frames_per_episode",
}


def fits_vector_env(entry: Registration) -> bool:
    """Whether ALE's vector env can do all that this id asks for."""
    plain = entry.entry_point == ENTRY_POINT and not entry.additional_wrappers
    return plain and entry.kwargs.keys() <= OPTIONS


def runs_on_vector_env(env: str) -> bool:
    entry = gym.registry.get(env.rpartition(":")[2])
    return entry is not None and fits_vector_env(entry)


def game_of(env: str) -> str | None:
    """The ROM behind an id."""
    entry = gym.registry.get(env.rpartition(":")[2])
    return entry.kwargs.get("game") if entry and entry.entry_point == ENTRY_POINT else None


class AtariEnvs:
    last_fault = ""  # the emulator loses no episode

    def __init__(
        self,
        config: EnvConfig,
        entry: Registration,
        seeds: Sequence[int],
        threads: int,
        film: bool,
    ) -> None:
        registered = entry.kwargs
        protocol = AtariProtocol.of(config, registered)
        grayscale = config.grayscale is not False

        def emulator(height: int, width: int, grayscale: bool) -> AtariVectorEnv:
            # ALE's defaults hide raw rewards and mishandle lives, so every option is passed.
            return AtariVectorEnv(
                registered["game"],
                len(seeds),
                num_threads=min(threads, len(seeds)),
                max_num_frames_per_episode=2**31 - 1,
                repeat_action_probability=protocol.sticky_actions,
                full_action_space=protocol.all_actions,
                autoreset_mode="NextStep",
                img_height=height,
                img_width=width,
                grayscale=grayscale,
                stack_num=1,
                frameskip=protocol.frame_skip,
                maxpool=protocol.max_pool,
                noop_max=protocol.max_noops,
                episodic_life=False,
                life_loss_info=False,
                reward_clipping=False,
                use_fire_reset=config.fire_on_reset,
            )

        self._emulators = [emulator(*config.frame_shape, grayscale)]
        if film:
            # The vector env cannot render. A twin with the same seeds plays the same game.
            self._emulators.append(emulator(210, 160, grayscale=False))
        self._seeds = np.array(seeds)
        self._started = False
        self._ended = np.ones(len(seeds), bool)
        self._capped = np.zeros(len(seeds), bool)
        self._lives, self._ages = np.zeros((2, len(seeds)), np.int64)
        self._scores = np.zeros(len(seeds))
        game = protocol.rules(config)
        self._limit = config.step_limit(entry.max_episode_steps, game.step_limit)
        names = tuple(action.name for action in self._emulators[0].ale.get_action_set())
        num_actions = len(names)
        screen = View("screen", (1 if grayscale else 3, *config.frame_shape))
        obs = ObsSpec((screen,), config.frame_stack or 4)
        seen = {"grayscale": grayscale}
        self.spec = describe_env(config, game, obs, seen, num_actions, names, self._limit)

    def step(self, actions: np.ndarray) -> Step:
        first, capped = self._ended, self._capped
        results = [self._advance(emulator, actions, capped) for emulator in self._emulators]
        self._started = True
        self._screen: np.ndarray = results[-1][0][0, 0]
        obs, reward, terminated, lives = results[0]
        if reward.min() < 0:
            reward = np.array(list(map(unwrapped_reward, reward.tolist(), self._scores.tolist())))
        terminated = terminated & ~first
        life_lost = (lives < self._lives) & ~first
        # ALE's own cap stops in mid-step and returns a stale frame, so steps are counted here.
        self._ages = np.where(first, 0, self._ages + 1)
        self._capped = (self._ages >= self._limit) & ~terminated
        self._lives, self._ended = lives, terminated | self._capped
        self._scores = np.where(first, 0, self._scores + reward)
        screen = obs if obs.ndim == 4 else obs[:, 0].transpose(0, 3, 1, 2)
        frame = self.spec.obs.pack({"screen": screen})
        return Step(
            frame, reward * ~first, self._scores, first, terminated, self._capped, life_lost
        )

    def restart(self) -> None:
        self._ended = self._capped = np.ones_like(self._ended)

    def reseed(self, seeds: Sequence[int]) -> None:
        self._seeds = np.array(seeds)
        self._started = False
        self.restart()

    def _advance(
        self, emulator: AtariVectorEnv, actions: np.ndarray, capped: np.ndarray
    ) -> tuple[Any, ...]:
        obs: Any
        if not self._started:
            obs, info = emulator.reset(seed=self._seeds)
            return obs, np.zeros(len(capped)), np.zeros(len(capped), bool), info["lives"]
        obs, reward, terminated, _, info = emulator.step(actions)
        if capped.any():  # the other envs report their current frame again
            obs, info = emulator.reset(options={"reset_mask": capped})
        return obs, reward, terminated, info["lives"]

    def render(self) -> np.ndarray:
        return self._screen

    def close(self) -> None:
        self._emulators.clear()  # ALE ends its threads when it is collected
