"""On one thread, plain emulators stand in for ALE's vector env, and give the very same steps.

The vector env loads each ROM a second time to seed it, hands every step to another thread, and
resizes each whole screen. These load once, and resize only the rows that have changed.
"""

import math
from typing import Any

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms

from playfield.actors.envs.atari.protocol import AtariProtocol


class SerialEmulators:
    """This has the part of `AtariVectorEnv` that `AtariEnvs` uses, with a stack of one frame."""

    def __init__(
        self,
        game: str,
        seeds: np.ndarray,
        protocol: AtariProtocol,
        shape: tuple[int, int],
        grayscale: bool,
    ) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._rom = str(roms.get_rom_path(game))
        self._protocol = protocol
        self._ales = [ALEInterface() for _ in seeds]
        self._noops = [np.random.RandomState() for _ in seeds]
        self._load(seeds)
        ale = self._ales[0]
        self.action_set = (
            ale.getLegalActionSet() if protocol.all_actions else ale.getMinimalActionSet()
        )
        self._look = ALEInterface.getScreenGrayscale if grayscale else ALEInterface.getScreenRGB
        screens = (len(seeds), *ale.getScreenDims(), *(() if grayscale else (3,)))
        self._last = np.zeros(screens, np.uint8)  # the last two screens of a step
        self._before_last = np.zeros(screens, np.uint8)
        self._resizer = Resizer(screens, shape)

    def reset(
        self, *, seed: np.ndarray | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Open an episode in every env, or in those of the option `reset_mask`."""
        if seed is not None and not np.array_equal(seed, self._unplayed_seeds):
            self._load(seed)
        self._unplayed_seeds: np.ndarray = np.empty(0)
        for env in np.flatnonzero(options["reset_mask"]) if options else range(len(self._ales)):
            self._open_episode(int(env))
        return self._observe()

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, None, dict[str, np.ndarray]]:
        """Repeat each action. An env whose episode is over opens another in place of that."""
        rewards = [self._play(env, action) for env, action in enumerate(actions.tolist())]
        terminated = [ale.game_over() for ale in self._ales]
        obs, info = self._observe()
        return obs, np.array(rewards, np.int32), np.array(terminated), None, info

    def _load(self, seeds: np.ndarray) -> None:
        for ale, noops, seed in zip(self._ales, self._noops, seeds.tolist(), strict=True):
            ale.setFloat("repeat_action_probability", self._protocol.sticky_actions)
            ale.setInt("random_seed", seed)
            ale.loadROM(self._rom)
            noops.seed(seed)
        self._unplayed_seeds = seeds

    def _open_episode(self, env: int) -> None:
        ale = self._ales[env]
        ale.reset_game()
        for action in self._protocol.opening_actions(self._noops[env], self.action_set):
            ale.act(action)
            if ale.game_over():
                ale.reset_game()
        self._look(ale, self._last[env])
        self._before_last[env] = 0

    def _play(self, env: int, index: int) -> int:
        ale = self._ales[env]
        if ale.game_over():
            self._open_episode(env)
            return 0
        action = self.action_set[index].value
        reward = 0
        for left in reversed(range(self._protocol.frame_skip)):
            reward += ale.act(action)
            if ale.game_over():  # the vector env does not look at this last screen
                break
            if left == 0:
                self._look(ale, self._last[env])
            elif left == 1 and self._protocol.max_pool:
                self._look(ale, self._before_last[env])
        return reward

    def _observe(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if self._protocol.max_pool:
            np.maximum(self._last, self._before_last, out=self._last)
        lives = np.array([ale.lives() for ale in self._ales])
        return self._resizer.resize(self._last)[:, None], {"lives": lives}


class Resizer:
    """This resizes a batch of screens (N, H, W, ...), and reuses what it can of the last batch.

    When 210 rows shrink to 84, each band of 5 rows makes 2 by itself. So the bands that have
    changed can be resized as one tall image.
    """

    def __init__(self, screens: tuple[int, ...], shape: tuple[int, int]) -> None:
        count, height, width, *channels = screens
        self._shape = shape
        self._resized = np.zeros((count, *shape, *channels), np.uint8)
        bands = math.gcd(height, shape[0])
        # Every band has exactly the same weights only if the ratio is exact in binary. Enlarging
        # mixes neighbouring bands.
        is_exact = (shape[0] // bands).bit_count() == 1
        self._has_bands = is_exact and shape[0] <= height and shape[1] <= width
        self._seen = np.zeros((count * bands, height // bands, width, *channels), np.uint8)

    def resize(self, screens: np.ndarray) -> np.ndarray:
        """Return the resized screens, in an array that the next call overwrites."""
        import cv2

        height, width = self._shape
        if not self._has_bands:
            for screen, resized in zip(screens, self._resized, strict=True):
                cv2.resize(screen, (width, height), resized, interpolation=cv2.INTER_AREA)
            return self._resized
        bands = screens.reshape(self._seen.shape)
        now, before = (each.reshape(len(each), -1).view(np.uint64) for each in (bands, self._seen))
        (changed,) = (now != before).any(axis=1).nonzero()
        if len(changed):
            self._seen[changed] = tall = bands[changed]
            rows = len(changed) * len(screens) * height // len(bands)
            tall = tall.reshape(-1, *screens.shape[2:])
            small = cv2.resize(tall, (width, rows), interpolation=cv2.INTER_AREA)
            self._resized.reshape(len(bands), -1)[changed] = small.reshape(len(changed), -1)
        return self._resized
