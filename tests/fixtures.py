"""Scripted envs. Use as `--env fixtures:NAME-v0`."""

import os
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

from playfield.actors.envs.interfaces import EpisodeLostError

SIDE = 36


class Counting(gym.Env):
    """Pixels encode (env, episode, step). Episodes last 1 to 12 steps and end either way.

    Every step is also written to `LOG`, which is the naive record that replay is checked against.
    """

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
    action_space = gym.spaces.Discrete(3)
    LOG = {}  # noqa: RUF012  # (env, episode) -> [(action, reward, terminated)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.tag, self.episode = seed, -1
        self.episode += 1
        self.length = self.np_random.choice([1, 2, 3, 5, 12])
        self.steps = self.LOG[self.tag, self.episode] = []
        return self.frame(self.tag, self.episode, 0), {}

    def step(self, action):
        over = len(self.steps) + 1 == self.length
        terminated = bool(over and self.np_random.random() < 0.5)
        reward = float(self.np_random.integers(-3, 4))
        self.steps.append((action, reward, terminated))
        return self.frame(self.tag, self.episode, len(self.steps)), reward, terminated, over, {}

    @staticmethod
    def frame(*code):
        return np.resize(np.array(code, np.int32).view(np.uint8), (SIDE, SIDE))

    @staticmethod
    def read(frame):
        return tuple(frame.ravel()[:12].view(np.int32).tolist())


class Scripted(gym.Env):
    """Pays `rewards` in turn, then ends with these flags. The observation is the step's number."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, rewards=(1, 2, 4, 8), terminated=True, truncated=False):
        self.rewards, self.flags = rewards, (terminated, truncated)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        flags = self.flags if self.t == len(self.rewards) else (False, False)
        return np.full(1, self.t, np.float32), self.rewards[self.t - 1], *flags, {}


class Cue(gym.Env):
    """Three cues, each left or right. Only matching all three pays 1, so chance scores 1/8."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, image=False):
        self.image = image
        self.observation_space = (
            gym.spaces.Box(0, 255, (48, 64, 3), np.uint8) if image else gym.spaces.Discrete(6)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def show(self):
        self.cue, row = int(self.np_random.integers(2)), min(self.t, 2)
        if not self.image:
            return 2 * row + self.cue
        screen = np.full(self.observation_space.shape, 60, np.uint8)
        screen[16 * row : 16 * row + 12, 32 * self.cue : 32 * self.cue + 24] = 250
        return screen

    def step(self, action):
        right, self.t = action == self.cue, self.t + 1
        won = right and self.t == 3
        return self.show(), float(won), won or not right, False, {}


class Scattered(Cue):
    """The first cue is in a picture, the second in a binary image and the third in a vector."""

    def __init__(self):
        self.observation_space = gym.spaces.Dict(
            picture=gym.spaces.Box(0, 255, (48, 64, 3), np.uint8),
            more=gym.spaces.Tuple([gym.spaces.MultiBinary((37, 41)), gym.spaces.Box(0, 500, (2,))]),
        )

    def show(self):
        self.cue = int(self.np_random.integers(2))
        shown = [np.zeros((48, 64, 3), np.uint8), np.zeros((37, 41), np.int8), np.zeros(2)]
        place = np.s_[self.cue] if self.t >= 2 else np.s_[:, 16 * self.cue : 16 * self.cue + 12]
        shown[min(self.t, 2)][place] = (250, 1, 500)[min(self.t, 2)]
        return {"picture": shown[0], "more": tuple(shown[1:])}


class Recall(gym.Env):
    """Shows a cue, then nothing. The third action pays 1 if it repeats the cue, and else -1."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        self.t += 1
        over = self.t == 3
        return 2, over * (2.0 * (action == self.cue) - 1), over, False, {}


class Tally(Scripted):
    """Twelve steps, each of which pays its action."""

    def step(self, action):
        self.rewards = [float(action)] * 12
        return super().step(action)


class Signs(gym.Env):
    """Twelve steps, each showing one of two signs. An odd action pays 1."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return int(self.np_random.integers(2)), {}

    def step(self, action):
        self.t += 1
        return int(self.np_random.integers(2)), float(action % 2), self.t == 12, False, {}


class Lottery(gym.Env):
    """Two variables. The first moves at an episode's third step as its first step's cue said,
    which takes memory to foresee. Action 1 moves the second at random; action 0 pays."""

    observation_space = gym.spaces.Dict(
        screen=Counting.observation_space,
        cue=gym.spaces.Box(-9, 9, (1,)),
        variables=gym.spaces.Box(-99, 99, (2,)),
    )
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue, self.variables = 0, self.np_random.choice([-1, 1]), np.zeros(2)
        self.length = self.np_random.integers(4, 8)
        return self.show(), {}

    def show(self):
        cue = np.array([9 * self.cue * (self.t == 0)])
        return {"screen": Counting.frame(self.t), "cue": cue, "variables": self.variables}

    def step(self, action):
        self.t += 1
        moves = (self.t == 3) * self.cue, (action == 1) * self.np_random.choice([-1, 1])
        self.variables = self.variables + moves
        return self.show(), float(action == 0), self.t == self.length, False, {}


class Flaky(Scripted):
    """Loses its simulator at the third step of the episodes with these numbers."""

    def __init__(self, lost=(1,)):
        super().__init__()
        self.lost, self.episode = lost, -1

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        return super().reset()

    def step(self, action):
        if self.t == 2 and self.episode in self.lost:
            raise EpisodeLostError("the simulator crashed")
        return super().step(action)


class Faulty(Cue):
    """Misbehaves when a file of that name is in the folder FAULTS. `die` and `hang` work once."""

    def step(self, action):
        for fault in Path(os.environ["FAULTS"]).iterdir():
            if fault.name == "raise":
                raise RuntimeError("the simulator broke")
            if fault.name == "slow":
                time.sleep(0.02)
                continue
            if "ray::evaluator" in " ".join(psutil.Process().cmdline()).lower():
                continue  # these two are meant for an actor
            with suppress(FileNotFoundError):  # another actor took it first
                fault.unlink()
                time.sleep(600) if fault.name == "hang" else os._exit(1)
        return super().step(action)


for name, (kind, options) in {
    "Counting": (Counting, {}),
    "Terminates": (Scripted, {}),
    "Truncates": (Scripted, {"terminated": False, "truncated": True}),
    "EndsBothWays": (Scripted, {"truncated": True}),
    "PaysNaN": (Scripted, {"rewards": (1, np.nan)}),
    "Cue": (Cue, {}),
    "CueImage": (Cue, {"image": True}),
    "Scattered": (Scattered, {}),
    "Recall": (Recall, {}),
    "Tally": (Tally, {}),
    "Signs": (Signs, {}),
    "Lottery": (Lottery, {}),
    "Flaky": (Flaky, {}),
    "FlakyAtOnce": (Flaky, {"lost": (0,)}),
    "Hopeless": (Flaky, {"lost": range(99)}),
    "Faulty": (Faulty, {}),
}.items():
    gym.register(f"{name}-v0", kind, kwargs=options)
