"""Windows are cut from whole episodes, and are padded to make batches."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from typing_extensions import override

from playfield.replay.spec import ObsSpec


@dataclass(frozen=True, slots=True)
class Window:
    """A window is T consecutive steps of one episode."""

    start: int  # the first step's number in its episode
    frames: np.ndarray  # (stack - 1 + T, bytes), in the order of `frames_of`
    action: np.ndarray  # (T,)
    returns: np.ndarray  # (T,) from each step to the episode's end
    advantage: np.ndarray | None = None  # (T,), in the agent's own episodes
    rewards: np.ndarray | None = None  # (T,), in a dataset's
    terminated: bool = False  # whether a dataset's episode ends so, at the window's last step
    truncated: bool = False


@dataclass(frozen=True)
class Windows:
    """This is a batch of B windows."""

    windows: list[Window]

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """Return the batch's arrays, in which short windows are padded at their end.

        `frames` is (B, stack - 1 + T, bytes), where step t sees frames[t : t + stack]. `action`,
        `return_to_go`, `advantage`, `timestep`, `own` and `mask` are (B, T).
        """
        lengths = np.array([len(window.action) for window in self.windows])
        size = len(lengths)
        steps = lengths.max()
        frames = np.empty((size, spec.stack - 1 + steps, spec.frame_bytes), np.uint8)
        action = np.zeros((size, steps), np.int64)
        returns = np.zeros((size, steps), np.float32)
        advantage = np.zeros_like(returns)
        own = np.zeros((size, steps), bool)
        for row, (window, length) in enumerate(zip(self.windows, lengths, strict=True)):
            frames[row, : len(window.frames)] = window.frames
            frames[row, len(window.frames) :] = window.frames[-1]
            action[row, :length] = window.action
            returns[row, :length] = window.returns
            if window.advantage is not None:
                advantage[row, :length] = window.advantage
                own[row] = True
        starts = np.array([window.start for window in self.windows])
        return {
            "frames": frames,
            "action": action,
            "return_to_go": returns,
            "advantage": advantage,
            "own": own,
            "timestep": starts[:, None] + np.arange(steps),
            "mask": np.arange(steps) < lengths[:, None],
        }


@dataclass(frozen=True)
class Steps(Windows):
    """This is a batch of a dataset's windows, with a whole observation for each step."""

    gamma: float

    @override
    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """Return `obs` (B, T, stack, bytes), and these, each (B, T): `action`, `reward`,
        `discount`, `is_first`, `return_to_go`, `timestep` and `mask`."""
        batch = super().decode(spec)
        mask = batch["mask"]
        reward = np.zeros(mask.shape, np.float32)
        discount = np.where(mask, np.float32(self.gamma), np.float32(0))
        for row, window in enumerate(self.windows):
            reward[row, : len(window.action)] = window.rewards
            if window.terminated:
                discount[row, len(window.action) - 1] = 0
        stacks = sliding_window_view(batch["frames"], spec.stack, axis=1).swapaxes(2, 3)
        return {name: batch[name] for name in ("action", "return_to_go", "timestep", "mask")} | {
            "obs": stacks.copy(),
            "reward": reward,
            "discount": discount,
            "is_first": batch["timestep"] == 0,
        }


def frames_of(start: int, stop: int, stack: int) -> np.ndarray:
    """Return the numbers of the frames that these steps see. An episode's first is repeated."""
    return np.arange(start - stack + 1, stop).clip(min=0)


def returns_to_go(rewards: np.ndarray) -> np.ndarray:
    """Return for each step the sum of its reward and all later ones."""
    return rewards[::-1].cumsum(dtype=np.float64)[::-1]


def discounted(returns: np.ndarray, gamma: float) -> np.ndarray:
    """Return an episode's discounted returns, from its returns-to-go."""
    rewards_backwards = np.diff(returns[::-1], prepend=0).tolist()
    backwards = list(accumulate(rewards_backwards, lambda later, now: now + gamma * later))
    return np.array(backwards[::-1])
