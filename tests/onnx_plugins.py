"""Plug-in algorithms for the tests of `export onnx`. `--habit` chooses how the policy acts."""

from typing import Annotated

import numpy as np
import torch
from torch import nn

import playfield


class Config(playfield.Config):
    habit: Annotated[str, playfield.Mark.PLAY] = "plain"


class Network(nn.Module):
    """It has a core of each kind, and a `forward` that the default `outputs` cannot call."""

    def __init__(self, spec):
        super().__init__()
        self.spec = spec.obs
        inputs = sum(np.prod(shape) for shape in spec.obs.observation_shapes.values())
        self.gru = nn.GRU(int(inputs) + 2, 8)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.start = nn.Parameter(torch.randn(8))
        self.head = nn.Linear(8, spec.num_actions)

    def forward(self, obs, reward, last_action, hidden, cell):
        views = playfield.unpack(self.spec, obs).values()
        x = [
            *(view.reshape(len(view), -1) for view in views),
            reward[:, None],
            last_action[:, None],
        ]
        x, _ = self.gru(torch.cat(x, 1)[None], hidden[None])
        _, (hidden, cell) = self.lstm(x[0, :, None], (hidden[None], cell[None]))
        return self.head(hidden[0]), hidden[0], cell[0]


class Recurrent(playfield.Policy):
    def initial_state(self, count):
        start = self.network.start.detach().repeat(count, 1)
        return {"hidden": start, "cell": torch.ones(count, 8), "unread": torch.zeros(count)}

    def act(self, timestep, state, exploration):
        count = len(timestep.obs)
        first = timestep.is_first[:, None]
        initial = self.initial_state(count)
        before = [torch.where(first, initial[name], state[name]) for name in ("hidden", "cell")]
        last = torch.where(timestep.is_first, 0, timestep.last_action).float()
        reward = torch.where(timestep.is_first, 0, timestep.reward)
        logits, hidden, cell = self.network(timestep.obs, reward, last, *before)
        state = {"hidden": hidden, "cell": cell, "unread": logits[:, 0]}
        return playfield.PolicyOutput(self.sample(logits), state=state)


class Habitual(playfield.Policy):
    calls = 0

    def act(self, timestep, state, exploration):
        self.calls += 1
        count = len(timestep.obs)
        logits = self.network(timestep.obs)
        habits = {
            "plain": lambda: logits.argmax(1),
            "epsilon": lambda: self.epsilon_greedy(logits * 0 + torch.arange(6), 0.3),
            "softmax": lambda: self.sample(logits * 0 + torch.arange(6), 2),
            "torch": lambda: torch.distributions.Categorical(logits=logits).sample(),
            "item": lambda: logits.argmax(1) * int(logits.sum().item() > 0),
            "loop": lambda: torch.stack([logits[env].argmax() for env in range(count)]),
            "bytes": lambda: timestep.obs[:, 0, 0].long() % 2,
            "numpy": lambda: logits.argmax(1) * int(self.rng.integers(2)),
            "beta": lambda: self.draw(lambda rng: rng.beta(1, 1, count)).long(),
            "counter": lambda: logits.argmax(1) * 0 + self.calls % 6,
        }
        return playfield.PolicyOutput(habits[self.config.habit]())

    def outputs(self, timestep, state):
        logits = self.network(timestep.obs)
        return {"mean": logits.mean(1) + 1, "reward": logits[:, 0], "same": logits, "again": logits}


class Moody(playfield.Policy):
    """It hands on its own state: one part is drawn for each episode, and one changes in place."""

    def initial_state(self, count):
        flag = torch.zeros(count, dtype=torch.bool)
        return {"mood": self.random_actions(count), "total": torch.zeros(count), "flag": flag}

    def act(self, timestep, state, exploration):
        state["total"] += timestep.reward
        action = (state["mood"] + state["total"].long() + state["flag"]) % 6
        return playfield.PolicyOutput(action, state=state | {"flag": ~state["flag"]})


class Idle(playfield.Learner):
    def update(self, batch, progress):
        return {"loss": torch.zeros(())}


class WithMemory(playfield.Algorithm):
    Config = Config
    presets = {"quick": {"steps": 16, "envs_per_actor": 2}}  # noqa: RUF012

    def phases(self, config, spec):
        queue = playfield.QueueTable(4, 0.9, max_lag_updates=2)
        return [playfield.Phase("train", queue, playfield.PolicyLagLimiter(queue))]

    def network(self, config, spec):
        return Network(spec)

    def policy(self, config, network, context):
        return Recurrent(config, network, context)

    def learner(self, config, network, context):
        return Idle(config, network, context)


class WithHabits(WithMemory):
    def network(self, config, spec):
        encoder = playfield.Encoder(spec.obs, config)
        return nn.Sequential(encoder, nn.Linear(encoder.features, spec.num_actions))

    def policy(self, config, network, context):
        return Habitual(config, network, context)


class WithMoods(WithMemory):
    def policy(self, config, network, context):
        return Moody(config, network, context)
