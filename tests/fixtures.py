"""Scripted envs, and helpers that several test folders share. Use as `--env fixtures:NAME-v0`."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from actors.config import EnvConfig
from actors.envs import make_envs, probe
from actors.interfaces import EpisodeLostError, Seat, Sight
from actors.recording import Recorder, header_of
from actors.rollout import Actor
from cluster.backend import InlineHandle
from replay.client import PackedBatch, TableWriter
from replay.dataset import Dataset, Header
from replay.episode import Episode
from replay.spec import ObsSpec, View
from replay.stores import LocalStore

ROOT = Path(__file__).resolve().parent.parent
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


def act(policy, obs):
    """The actions and extras at the start of an episode."""
    sight = Sight(obs, np.zeros(len(obs)), np.ones(len(obs), bool))
    return policy.act(sight, policy.memory(len(obs)))[:2]


def one_view(shape, stack):
    return ObsSpec((View("obs", shape),), stack)


def first_view(spec, frames):
    return next(iter(spec.unpack(frames).values()))


class Watcher:
    """A random policy that remembers what it saw. Its value extras follow from the observation."""

    def __init__(self, spec, seat):
        self.num_actions, self.rng = spec.num_actions, np.random.default_rng(seat.seed)
        self.spec, self.seen, self.loaded = spec.obs, [], []

    def load(self, weights):
        self.loaded.append(weights)

    def memory(self, count):
        return {}

    def act(self, sight, memory):
        obs = first_view(self.spec, sight.obs)
        self.seen.append(obs.copy())
        newest = obs[:, -1].reshape(len(obs), -1)[:, 0].astype(np.float32)
        extras = {"q_taken": newest, "q_best": 10 * newest}
        return self.rng.integers(self.num_actions, size=len(obs)), extras, memory


def make_actor(env, shards, streams=range(1), num_streams=None, incarnation=0, **settings):
    seat = Seat(100 * incarnation + streams.start, 1, streams, num_streams or len(streams))
    writer = TableWriter([InlineHandle(shard) for shard in shards], seat.num_streams)
    return Actor(EnvConfig(env=env, **settings), Watcher, writer, seat, incarnation)


def make_queue_actor(env, table, shard, streams=range(1), **settings):
    seat, writer = (
        Seat(streams.start, 1, streams, streams.stop),
        table.writer([shard], streams.stop),
    )
    return Actor(EnvConfig(env=env, **settings), Watcher, writer, seat, 0)


def all_items(shard, spec):
    """Every item of a shard whose priorities are equal, oldest first: strata then hit each once."""
    sample, _ = shard.sample(shard.status().items)
    order = np.argsort(sample.columns["key"])
    columns = {name: column[order] for name, column in sample.columns.items()}
    assert len(set(columns["key"])) == len(order)
    items = PackedBatch(columns, sample.blocks).decode(spec) | {"key": columns["key"]}
    return items | {name: first_view(spec, items[name]) for name in ("obs_t", "obs_tpn")}


def read_dataset(path):
    """Each episode as (frames, actions, rewards, terminated)."""
    dataset = Dataset(Path(path))
    return [
        (np.concatenate(list(e.frames())), e.actions.tolist(), e.rewards.tolist(), e.terminated)
        for e in dataset.episodes(dataset.index())
    ]


def random_dataset(path, obs, lengths, seed=0, **header):
    """Returns what `read_dataset` should."""
    rng, expected = np.random.default_rng(seed), []
    header = Header(source="test", env=None, protocol={}, obs=obs, num_actions=3, **header)
    for steps in lengths:
        count = steps + header.last_frames
        arrays = {
            view.name: rng.integers(2 if view.binary else 256, size=(count, *view.shape))
            for view in obs.views
        }
        actions, rewards = rng.integers(3, size=steps), rng.normal(size=steps)
        expected.append((obs.pack(arrays), actions.tolist(), rewards.tolist(), rng.random() < 0.5))
    Dataset.create(Path(path), header).add_all(
        Episode(np.array(a), np.array(r), end, partial(np.array_split, frames, 1 + len(a) // 7))
        for frames, a, r, end in expected
    )
    return expected


def played_dataset(path, env, episodes, skill=0, **settings):
    """The games of a player who is random but for a share `skill` of Recall's answers."""
    config = EnvConfig(env=env, **settings)
    Dataset.create(Path(path), header_of(config, probe(config)[0], "random play"))
    envs, recorder = make_envs(config, [0]), Recorder(LocalStore(Path(path)))
    rng, cue = np.random.default_rng(0), 0
    while episodes:
        action = rng.integers(envs.spec.num_actions, size=1)
        if rng.random() < skill:
            action[0] = cue
        recorder.note(action, step := envs.step(action))
        cue = step.frame.view("f4").argmax() if skill and step.first[0] else cue
        episodes -= int(step.terminated[0] or step.truncated[0])
    recorder.flush()
    envs.close()
    return Path(path)


# Flags that make a run on the Cue envs take about a second.
TINY = [
    *("--algo=rainbow", "--env=fixtures:Cue-v0", "--warmup-steps=300", "--capacity=4000"),
    *("--hidden-units=32", "--batch-size=32", "--envs-per-actor=4", "--segment-steps=16"),
    "--replay-ratio=4",
    *("--publish-every-updates=8", "--target-sync-updates=20", "--n-step=2", "--atoms=11"),
    *("--value-max=1", "--learning-rate=3e-3", "--learner-threads=1", "--device=cpu"),
]
TINY_A2C = [
    *(
        "--algo=a2c",
        "--preset=plain",
        "--env=fixtures:Cue-v0",
        "--hidden-units=32",
        "--envs-per-actor=8",
    ),
    *("--rollout-steps=4", "--learning-rate=5e-3", "--learner-threads=1", "--device=cpu"),
]
TINY_DT = [
    *("--algo=dt-rwkv", "--hidden-units=16", "--width=16", "--window-steps=4", "--batch-size=16"),
    *("--steps-per-timestep=1", "--warmup-updates=5", "--learning-rate=1e-2", "--dropout=0"),
    *("--learner-threads=1", "--device=cpu", "--temperature=1"),
]
TINY_STYLES = [
    *("--algo=styles", "--hidden-units=16", "--rank=3", "--group-steps=6", "--learning-rate=1e-2"),
    *("--groups-per-update=8", "--learner-threads=1", "--device=cpu"),
]
TINY_CURIOSITY = [
    *("--algo=curiosity", "--env=fixtures:Lottery-v0", "--hidden-units=64", "--lstm-units=64"),
    *("--streams=16", "--window-steps=4", "--model-learning-rate=3e-3", "--rollout-steps=4"),
    *("--collect-episodes=100", "--model-updates=100", "--controller-steps=1500", "--passes=1"),
    *(
        "--frame-size=36",
        "--learning-rate=1e-2",
        "--segment-steps=8",
        "--learner-threads=1",
        "--device=cpu",
    ),
]
