"""Actors, policies and datasets that several test folders share."""

import io
import struct
from functools import partial
from pathlib import Path

import numpy as np
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from playfield.actors.actor import Actor
from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs, probe
from playfield.actors.interfaces import ActorContext, PolicyOutput, TimeStep
from playfield.actors.recording import Recorder, header_of
from playfield.cluster.backends.inline import InlineHandle
from playfield.replay.common.stores import LocalStore
from playfield.replay.datasets.dataset import DatasetFolder, Header
from playfield.replay.datasets.episode import Episode
from playfield.replay.prioritized.table import PackedBatch, PrioritizedWriter
from playfield.replay.spec import ObsSpec, View

ROOT = Path(__file__).resolve().parent.parent


def act(runner, obs):
    """The actions and extras of a policy's runner, at the start of an episode."""
    count = len(obs)
    timestep = TimeStep(obs, np.zeros(count), np.ones(count, bool), np.zeros(count, np.int64))
    return runner.act(timestep, runner.initial_state(count))[:2]


def one_view(shape, stack):
    return ObsSpec((View("obs", shape),), stack)


def first_view(spec, frames):
    return next(iter(spec.unpack(frames).values()))


class Watcher:
    """A random policy that remembers what it saw. Its value extras follow from the observation."""

    players, narrates = (), False

    def __init__(self, spec, context):
        self.num_actions, self.rng = spec.num_actions, np.random.default_rng(context.seed)
        self.spec, self.seen, self.loaded = spec.obs, [], []

    def load(self, weights):
        self.loaded.append(weights)

    def initial_state(self, count):
        return {}

    def initial_state_of(self, player):
        return {}

    def narrate(self, screen, timestep, state):
        return screen

    def act(self, timestep, state, progress=1):
        obs = first_view(self.spec, timestep.obs)
        self.seen.append(obs.copy())
        newest = obs[:, -1].reshape(len(obs), -1)[:, 0].astype(np.float32)
        extras = {"q_taken": newest, "q_best": 10 * newest}
        return PolicyOutput(self.rng.integers(self.num_actions, size=len(obs)), extras, state)


def make_actor(env, shards, streams=range(1), num_streams=None, incarnation=0, **settings):
    context = ActorContext(
        100 * incarnation + streams.start, 1, streams, num_streams or len(streams)
    )
    writer = PrioritizedWriter([InlineHandle(shard) for shard in shards], context.num_streams)
    return Actor(EnvConfig(env=env, **settings), Watcher, writer, context, incarnation)


def make_queue_actor(env, table, shard, streams=range(1), **settings):
    context, writer = (
        ActorContext(streams.start, 1, streams, streams.stop),
        table.writer([shard], streams.stop),
    )
    return Actor(EnvConfig(env=env, **settings), Watcher, writer, context, 0)


def all_items(shard, spec):
    """Every item of a shard whose priorities are equal, oldest first: strata then hit each once."""
    sample, _ = shard.sample(shard.status().items)
    order = np.argsort(sample.columns["key"])
    columns = {name: column[order] for name, column in sample.columns.items()}
    assert len(set(columns["key"])) == len(order)
    items = PackedBatch(columns, sample.blocks).decode(spec) | {"key": columns["key"]}
    return items | {name: first_view(spec, items[name]) for name in ("obs", "next_obs")}


def read_dataset(path):
    """Each episode as (frames, actions, rewards, terminated)."""
    dataset = DatasetFolder(Path(path))
    return [
        (np.concatenate(list(e.frames())), e.actions.tolist(), e.rewards.tolist(), e.terminated)
        for e in dataset.episodes(dataset.index())
    ]


def scalars(run):
    """(name, value, step) from a run's TensorBoard files, whose checksums must be right."""
    for path in sorted(Path(run).glob("events.out.tfevents.*")):
        data = io.BytesIO(path.read_bytes())
        while size := data.read(8):
            assert struct.unpack("<I", data.read(4)) == (masked_crc32c(size),)
            record = data.read(*struct.unpack("<Q", size))
            assert struct.unpack("<I", data.read(4)) == (masked_crc32c(record),)
            event = Event.FromString(record)
            yield from ((each.tag, each.simple_value, event.step) for each in event.summary.value)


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
    DatasetFolder.create(Path(path), header).add_all(
        Episode(np.array(a), np.array(r), end, partial(np.array_split, frames, 1 + len(a) // 7))
        for frames, a, r, end in expected
    )
    return expected


def played_dataset(path, env, episodes, skill=0, **settings):
    """The games of a player who is random but for a share `skill` of Recall's answers."""
    config = EnvConfig(env=env, **settings)
    DatasetFolder.create(Path(path), header_of(config, probe(config)[0], "random play"))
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


def interpret_tapes(monkeypatch):
    """Have a captured function replay its tape operator by operator, which needs no compiler."""

    class Interpreter:
        def __init__(self, recording):
            self._tape = recording.tape

        def program(self, may_start, wait):
            return self._tape.run if may_start else None

    monkeypatch.setattr("playfield.kernels.capture.captured.Compilation", Interpreter)
