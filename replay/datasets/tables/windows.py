"""Windows of consecutive steps from whole episodes, and the batches that they make."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from playfield.replay.spec import ObsSpec


@dataclass(frozen=True, slots=True)
class Window:
    start: int  # the first step's number in its episode
    frames: np.ndarray  # (stack - 1 + T, bytes), in the order of `frames_of`
    action: np.ndarray  # (T,)
    returns: np.ndarray  # (T,) from each step to the episode's end
    advantage: np.ndarray | None = None  # (T,), in the agent's own games


@dataclass(frozen=True)
class Windows:
    windows: list[Window]

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """`frames` (B, stack - 1 + T, bytes), where step t sees frames[t : t + stack]; and
        `action`, `return_to_go`, `advantage`, `timestep`, `own` and `mask` (B, T). Short windows
        are padded at their end."""
        lengths = np.array([len(window.action) for window in self.windows])
        size, steps = len(lengths), lengths.max()
        frames = np.empty((size, spec.stack - 1 + steps, spec.frame_bytes), np.uint8)
        action, returns = np.zeros((size, steps), np.int64), np.zeros((size, steps), np.float32)
        advantage, own = np.zeros_like(returns), np.zeros((size, steps), bool)
        for row, (window, length) in enumerate(zip(self.windows, lengths, strict=True)):
            frames[row, : len(window.frames)] = window.frames
            frames[row, len(window.frames) :] = window.frames[-1]
            action[row, :length], returns[row, :length] = window.action, window.returns
            if window.advantage is not None:
                advantage[row, :length], own[row] = window.advantage, True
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


def frames_of(start: int, stop: int, stack: int) -> np.ndarray:
    """The numbers of the frames that these steps see. An episode starts with its first repeated."""
    return np.arange(start - stack + 1, stop).clip(min=0)


def returns_to_go(rewards: np.ndarray) -> np.ndarray:
    """For each step, its reward and all later ones."""
    return rewards[::-1].cumsum(dtype=np.float64)[::-1]


def discounted(returns: np.ndarray, gamma: float) -> np.ndarray:
    """From an episode's returns-to-go to its discounted ones."""
    rewards = np.diff(returns[::-1], prepend=0).tolist()
    return np.array(list(accumulate(rewards, lambda later, now: now + gamma * later))[::-1])
