"""Plain Atari games run on ALE's C++ vector env, or with one thread on a stand-in for it."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec as Registration
from typing_extensions import override

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari.protocol import AtariProtocol, unwrapped_reward
from playfield.actors.envs.atari.serial import SerialEmulators
from playfield.actors.envs.in_force import describe_env
from playfield.actors.envs.interfaces import Envs, Step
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
Emulator = AtariVectorEnv | SerialEmulators


def fits_vector_env(entry: Registration, keywords: Iterable[str] = ()) -> bool:
    """Return whether ALE's vector env can do all that this id and these keywords ask for."""
    plain = entry.entry_point == ENTRY_POINT and not entry.additional_wrappers
    return plain and OPTIONS.issuperset([*entry.kwargs, *keywords])


def runs_on_vector_env(env: str) -> bool:
    """Return whether this id is registered, and fits ALE's vector env."""
    entry = gym.registry.get(env.rpartition(":")[2])
    return entry is not None and fits_vector_env(entry)


def game_of(env: str) -> str | None:
    """Return the ROM behind an id, or None if the id is not ale-py's own env."""
    entry = gym.registry.get(env.rpartition(":")[2])
    if entry is None or entry.entry_point != ENTRY_POINT:
        return None
    return entry.kwargs.get("game")


class AtariEnvs(Envs):
    """This batch leaves frame skipping, resizing and threads to its emulators."""

    last_fault = ""  # the emulator loses no episode

    def __init__(
        self,
        config: EnvConfig,
        entry: Registration,
        seeds: Sequence[int],
        threads: int,
        film: bool,
    ) -> None:
        options = entry.kwargs | config.keywords
        protocol = AtariProtocol.of(config, options)
        grayscale = config.grayscale is not False

        def emulator(height: int, width: int, grayscale: bool) -> Emulator:
            if min(threads, len(seeds)) == 1 and find_spec("cv2"):  # ALE has its own OpenCV
                shape = height, width
                return SerialEmulators(options["game"], np.array(seeds), protocol, shape, grayscale)
            # ALE's defaults hide raw rewards and mishandle lives, so every option is passed.
            return AtariVectorEnv(
                options["game"],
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
            # The vector env cannot render. A twin with the same seeds plays the same episodes.
            self._emulators.append(emulator(210, 160, grayscale=False))
        self._seeds = np.array(seeds)
        self._started = False
        self._is_stepping = False
        self._ended = np.ones(len(seeds), bool)
        self._capped = np.zeros(len(seeds), bool)  # those that ALE will not reset by itself
        self._lives = np.zeros(len(seeds), np.int64)
        self._lengths = np.zeros(len(seeds), np.int64)
        self._scores = np.zeros(len(seeds))
        self._no_info = np.full(len(seeds), None)

        rules = protocol.rules(config)
        self._limit = config.step_limit(entry.max_episode_steps, rules.step_limit)
        own = self._emulators[0]
        actions = own.action_set if isinstance(own, SerialEmulators) else own.ale.get_action_set()
        names = tuple(action.name for action in actions)
        screen = View("screen", (1 if grayscale else 3, *config.frame_shape))
        obs = ObsSpec((screen,), config.frame_stack or 4)
        image_settings = {"grayscale": grayscale}
        self.spec = describe_env(config, rules, obs, image_settings, len(names), names, self._limit)

    @override
    def begin_step(self, actions: np.ndarray) -> None:
        (emulator, *twin) = self._emulators
        can_begin = self._started and not self._is_stepping and not twin
        if can_begin and isinstance(emulator, AtariVectorEnv):
            emulator.send(actions)
            self._is_stepping = True

    @override
    def step(self, actions: np.ndarray) -> Step:
        first = self._ended
        results = [self._advance(emulator, actions) for emulator in self._emulators]
        self._started = True
        obs, reward, terminated, lives = results[0]
        self._filmed_obs: np.ndarray = results[-1][0]
        if reward.min() < 0:
            reward = np.array(list(map(unwrapped_reward, reward.tolist(), self._scores.tolist())))
        reward = np.where(first, 0, reward)
        terminated = terminated & ~first
        life_lost = (lives < self._lives) & ~first
        # ALE's own cap stops in mid-step and returns a stale frame, so steps are counted here.
        self._lengths = np.where(first, 0, self._lengths + 1)
        self._capped = (self._lengths >= self._limit) & ~terminated
        self._ended = terminated | self._capped
        self._lives = lives
        self._scores = np.where(first, 0, self._scores + reward)
        is_gray = obs.ndim == 4
        screen = obs if is_gray else obs[:, 0].transpose(0, 3, 1, 2)
        frame = self.spec.obs.pack({"screen": screen})
        ends = terminated, self._capped
        return Step(frame, reward, self._scores, first, *ends, life_lost, self._no_info)

    @override
    def restart(self) -> None:
        self._ended = np.ones_like(self._ended)
        self._capped = np.ones_like(self._ended)

    @override
    def reseed(self, seeds: Sequence[int]) -> None:
        self._seeds = np.array(seeds)
        self._started = False
        self.restart()

    @override
    def render(self) -> np.ndarray:
        screen: np.ndarray = self._filmed_obs[0, 0].copy()  # of the first env, in a stack of one
        return screen

    @override
    def close(self) -> None:
        self._emulators.clear()  # ALE ends its threads when it is collected

    def _advance(self, emulator: Emulator, actions: np.ndarray) -> tuple[Any, ...]:
        """Return each env's screen, reward, whether it terminated, and its lives."""
        obs: Any
        if not self._started:
            obs, info = emulator.reset(seed=self._seeds)
            count = len(self._seeds)
            return obs, np.zeros(count), np.zeros(count, bool), info["lives"]
        if self._is_stepping and isinstance(emulator, AtariVectorEnv):
            self._is_stepping = False
            obs, reward, terminated, _, info = emulator.recv()
        else:
            obs, reward, terminated, _, info = emulator.step(actions)
        if self._capped.any():  # the other envs report their current frame again
            obs, info = emulator.reset(options={"reset_mask": self._capped})
        return obs, reward, terminated, info["lives"]
