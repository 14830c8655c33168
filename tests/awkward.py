"""Envs as researchers really write them, and envs that go wrong. Use as `--env awkward:NAME-v0`."""

import multiprocessing
import os
import signal
import sys
import threading
import time

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TransformReward


class Quiz(gym.Env):
    """Ten questions, each showing one of two observations. Chance gets five right."""

    action_space = Discrete(2)

    def __init__(self, space=None, shown=None, right=1.0, wrong=0.0):
        self.observation_space = Box(0, 1, (2,)) if space is None else space
        self.shown = np.eye(2, dtype="f4") if shown is None else shown
        self.pay, self.steps = (wrong, right), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = 0
        return self.ask(), {}

    def ask(self):
        self.answer = int(self.np_random.integers(2))
        return self.shown[self.answer].copy()

    def step(self, action):
        self.steps, self.asked = self.steps + 1, self.asked + 1
        reward = self.pay[int(action == self.answer)]
        return self.ask(), reward, self.asked == 10, False, {}


def bars(dark, light, dtype="f4", shape=(28, 40)):
    """Two images, with the left or the right half lit."""
    shown = np.full((2, *shape), dark, dtype)
    shown[0, :, : shape[1] // 2] = shown[1, :, shape[1] // 2 :] = light
    return shown


def plain_colours(*colours):
    return np.array(colours, np.uint8)[:, None, None].repeat(40, 1).repeat(40, 2)


GLARE = bars(0.001, 0.002)
GLARE[:, 0, 0] = 255
DOTS = np.zeros((2, 150, 150), np.uint8)
DOTS[0, 40, 40] = DOTS[1, 100, 100] = 1
# Both pairs have one shade of grey.
COLOURS, STACKS = plain_colours((0, 60, 0), (118, 0, 0)), plain_colours((0, 97, 0), (190, 0, 0))
SEEN = {
    "Loose": (Box(-1e9, 1e9, (28, 40)), bars(3, 70)),
    "Dim": (Box(0, 255, (28, 40)), bars(0.2, 0.3)),
    "Glare": (Box(0, 255, (28, 40)), GLARE),
    "Depth": (Box(0, 65535, (28, 40), np.uint16), bars(30_000, 30_020, np.uint16)),
    "Unbounded": (Box(-np.inf, np.inf, (40, 40)), bars(-1e6, 1e6, shape=(40, 40))),
    "Labels": (Box(0, 255, (28, 40), np.uint8), bars(0, 1, np.uint8)),
    "Dots": (Box(0, 255, (150, 150), np.uint8), DOTS),
    "Colours": (Box(0, 255, (40, 40, 3), np.uint8), COLOURS),
    "Stack": (Box(0, 255, (3, 40, 40), np.uint8), STACKS.transpose(0, 3, 1, 2)),
    "Faint": (Box(0, 1, (2,)), 1e-6 * np.eye(2, dtype="f4")),
    "Offset": (Box(0, 1e6, (2,)), 1e5 + np.eye(2, dtype="f4")),
    "Overshoots": (Box(0, 1, (2,)), 3 * np.eye(2, dtype="f4")),
}
PAID = {"Huge": (3e6, 1e6), "Tiny": (1e-7, 0), "Costly": (-1e5, -3e5)}


class Crashes(Quiz):
    """Pays a thousand times its usual reward, once in a while and whatever the action."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - 1000 * (self.steps % 1500 == 30), *rest


class Wanders(Quiz):
    """Works in a folder of its own, as the wrappers of many simulators do."""

    def __init__(self):
        super().__init__()
        if not os.path.exists("assets"):
            os.makedirs("simulator/assets", exist_ok=True)
            os.chdir("simulator")

    def step(self, action):
        os.listdir("assets")
        return super().step(action)


class Lingers(Quiz):
    """Leaves a thread behind that Python would wait for."""

    def __init__(self):
        super().__init__()
        threading.Thread(target=time.sleep, args=(200,)).start()


class Stops(Quiz):
    """Has a time limit of its own, which no spec tells."""

    def step(self, action):
        obs, reward, over, _, info = super().step(action)
        return obs, reward, False, over, info


class Painted(Quiz):
    """Its rendering is in floats, takes random numbers, and is blank under SDL's dummy driver."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__(Box(0, 255, (28, 40), np.uint8), bars(40, 220, np.uint8))
        self.render_mode = render_mode

    def ask(self):
        self.canvas = super().ask() * (os.environ.get("SDL_VIDEODRIVER") != "dummy")
        return self.canvas

    def render(self):
        self.np_random.random()
        return np.dstack([self.canvas / 255] * 3)


class Event(Quiz):
    """Calls `Event.happen` with the steps that this env has taken, before each."""

    happen = staticmethod(int)

    def step(self, action):
        Event.happen(self.steps)
        return super().step(action)


class Drops(Quiz):
    """Fails at its 57th step, and at every one after."""

    def step(self, action):
        if self.steps >= 56:
            raise ConnectionResetError("the simulator hung up")
        return super().step(action)


class Exits(Quiz):
    def step(self, action):
        return sys.exit(0) if self.steps > 150 else super().step(action)


class Forks(Quiz):
    """Its helper process ends when it is terminated, as any does that has the usual handlers."""

    def __init__(self):
        super().__init__()
        self.helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(200,))
        self.helper.start()

    def close(self):
        self.helper.terminate()
        self.helper.join()


class Sticks(Quiz):
    def step(self, action):
        if self.steps == 150:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        return super().step(action)


class Wide(Quiz):
    action_space = Discrete(4096)


def bonus(env):
    return TransformReward(env, lambda reward: reward + 1)


def prepared_pong():
    return FrameStackObservation(AtariPreprocessing(gym.make("PongNoFrameskip-v4")), 3)


for name, (space, shown) in SEEN.items():
    gym.register(f"{name}-v0", lambda space=space, shown=shown: Quiz(space, shown))
for name, (right, wrong) in PAID.items():
    gym.register(f"{name}-v0", Quiz, kwargs={"right": right, "wrong": wrong})
for kind in (
    Quiz,
    Crashes,
    Wanders,
    Lingers,
    Stops,
    Painted,
    Event,
    Drops,
    Exits,
    Forks,
    Sticks,
    Wide,
):
    gym.register(f"{kind.__name__}-v0", kind)
gym.register("Long-v0", Quiz, max_episode_steps=50_000)

PONG = gym.spec("PongNoFrameskip-v4")
BONUS = (gym.envs.registration.WrapperSpec("bonus", "awkward:bonus", {}),)
gym.register(
    "BonusPong-v0",
    PONG.entry_point,
    kwargs=PONG.kwargs,
    max_episode_steps=100,
    additional_wrappers=BONUS,
)
gym.register("ShortPong-v0", PONG.entry_point, kwargs=PONG.kwargs, max_episode_steps=30)
gym.register("ModePong-v0", PONG.entry_point, kwargs=PONG.kwargs | {"mode": 1, "difficulty": 2})
gym.register("MadePong-v0", lambda: ale_py.AtariEnv(**PONG.kwargs))
gym.register("PreparedPong-v0", prepared_pong)
