"""The state model's memory, in training and in play."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from playfield.actors.actor import Actor
from playfield.actors.envs.make import probe
from playfield.actors.interfaces import ActorContext
from playfield.learners.core import factories
from playfield.learners.core.config.build import build_config
from playfield.learners.core.device import LearnerContext, set_up
from playfield.learners.curiosity import held_out
from playfield.replay.queue import cut
from playfield.replay.table import ReaderContext

from helpers import played_dataset, read_dataset

ENV = "fixtures:Lottery-v0"


def make(seed=0, **changes):
    sizes = {
        "hidden_units": 8,
        "lstm_units": 8,
        "streams": 3,
        "precision": "fp32",
        "frame_size": 36,
    }
    config = build_config({"algo": "curiosity", "env": ENV} | sizes | changes)
    spec = probe(config)[0]
    context = LearnerContext(spec, seed, precision=set_up("cpu", "fp32", 1))
    return config, spec, factories.make_learner(config, context)


def tensors(packed, spec):
    return {name: torch.from_numpy(each) for name, each in packed.decode(spec.obs).items()}


def from_its_start(model, frames, actions):
    """The oracle: one episode alone, from a state of zeros."""
    obs, action = torch.as_tensor(np.asarray(frames))[: len(actions), None], torch.tensor(actions)
    inputs = model.see(obs, torch.float32), action, torch.zeros(len(actions), dtype=torch.bool)
    return model(*(each[:, None] for each in inputs), torch.zeros(1, 2, 2, 8))[0][:, 0]


def reader_of(config, spec, path):
    _, model_phase, _ = factories.make_phases(config, spec)
    reader = model_phase.table.reader(ReaderContext(spec.obs, 0))
    reader.begin_phase(True, path)
    return reader


@pytest.mark.parametrize("window_steps", [1, 3, 20])
def test_windows_of_any_length_predict_as_whole_episodes_do(tmp_path, window_steps):
    config, spec, learner = make(window_steps=window_steps, hold_out_every=2)
    episodes = read_dataset(played_dataset(tmp_path, ENV, 16, frame_size=36))
    expected = torch.cat([from_its_start(learner.model, *each[:2]) for each in episodes[1::2]])
    state, found = None, []
    for packed in reader_of(config, spec, tmp_path).held_out():
        batch = tensors(packed, spec)
        log_probs, _, state = learner._predict(batch, state)
        found.append(log_probs[batch["mask"]])
    torch.testing.assert_close(torch.cat(found).sort(0).values, expected.sort(0).values)
    torch.testing.assert_close(expected.exp().sum(2), torch.ones(len(expected), 2))


def test_streams_hold_whole_training_episodes_in_order(tmp_path):
    config, spec, _ = make(window_steps=3, hold_out_every=3, frame_stack=2)
    episodes = read_dataset(played_dataset(tmp_path, ENV, 9, frame_size=36))
    batches = [each.decode(spec.obs) for each in reader_of(config, spec, tmp_path).take(30)]
    obs = np.concatenate([batch["obs"][:-1] for batch in batches])
    action, first = (np.concatenate([each[n] for each in batches]) for n in ("action", "is_first"))
    seen = set()
    for stream in range(3):
        starts = np.flatnonzero(first[:, stream])
        assert starts[0] == 0
        for start, end in zip(starts, starts[1:], strict=False):  # noqa: RUF007
            own = obs[start:end, stream]
            played = own[:, 1].tolist(), action[start : end - 1, stream].tolist()
            seen.add([(frames.tolist(), actions) for frames, actions, *_ in episodes].index(played))
            np.testing.assert_equal(own[:, 0], own[[0, *range(len(own) - 1)], 1])
    assert seen == {0, 2, 3, 5, 6, 8}


def test_every_step_of_a_window_is_trained_on_and_no_gradient_leaves_it(tmp_path, no_read_back):
    config, spec, learner = make(window_steps=6, amsgrad=True)
    reader = reader_of(config, spec, played_dataset(tmp_path, ENV, 9, frame_size=36))
    for batch in (tensors(packed, spec) for packed in reader.take(2)):
        learner.updates = 1  # so that the inputs are not centred anew
        log_probs, happened, _ = learner._predict(batch, learner._state)
        with no_read_back:
            metrics = learner.learn(batch, 0)
        mask = batch["mask"]
        expected = torch.nn.functional.nll_loss(log_probs[mask].mT, happened[mask])
        assert metrics["loss"].item() == pytest.approx(expected.item())
        assert not learner._state.requires_grad and metrics["model_gradient_norm"] > 0


@pytest.mark.parametrize("memory", [True, False])
def test_actors_carry_state_across_segments_and_drop_it_with_episodes_and_models(memory):
    config, spec, _ = make(memory=memory, game_reward_weight=2, max_episode_steps=6)
    rollouts, context = [], ActorContext(0, 1, range(3), 3)
    table = SimpleNamespace(add=rollouts.append, shards=[])
    actor = Actor(config, partial(factories.make_runner, config), table, context, 0)
    for version in (1, 2):  # each with a state model of its own
        learner, given = make(version, memory=memory, game_reward_weight=2)[2], []
        learner.begin_phase("controller")
        learner.controller.learn = lambda batch, _, given=given: given.append(batch) or {}
        learner.updates = 1  # the model's phase comes first
        learner.controller.optimizer.norms = dict
        actor.begin_phase(records=False, sends=True)
        for rows in (1, 3, 2, 9, 4):
            actor.collect(rows, version, learner.weights())
            learner.learn(batch := tensors(cut(rollouts[-1], rows, config.gamma)[0], spec), 0)
            given[-1]["raw"] = batch

        raw, paid = [each["raw"] for each in given], torch.cat([each["reward"] for each in given])
        obs = torch.cat([each["obs"][:-1] for each in raw] + [raw[-1]["obs"][-1:]])
        action, mask, reward = (
            torch.cat([b[n] for b in raw]) for n in ("action", "mask", "reward")
        )
        for env in range(3):
            start = 0
            for end in (~mask[:, env]).nonzero()[:, 0].tolist():
                own, frames = slice(start, end), obs[start : end + 1, env]
                log_probs = from_its_start(
                    learner.network.model, frames[:, 0], action[own, env].tolist()
                )
                happened = learner.network.model.variables(frames).diff(dim=0).sign().long() + 1
                nll = torch.nn.functional.nll_loss(log_probs.mT, happened, reduction="none")
                torch.testing.assert_close(paid[own, env], 0.1 * nll.mean(1) + 2 * reward[own, env])
                start = end + 1
            assert start > 8
        # The row that the learner bootstraps from is the one that the actor goes on with.
        for now, then in zip(given, given[1:], strict=False):  # noqa: RUF007
            ends = (
                each[now["mask"][-1]].view(torch.float32)
                for each in (now["obs"][-1], then["obs"][0])
            )
            torch.testing.assert_close(*ends)


def test_balanced_accuracy_is_the_mean_recall_of_the_changes_that_occur():
    happened = torch.tensor([[1, 1]] * 8 + [[2, 1]] * 2)
    rises = torch.tensor([0.01] * 6 + [0.3] * 3 + [0.05])[:, None].expand(10, 2)
    log_probs = torch.stack([0 * rises + 1e-3, 1 - rises, rises], 2).log()
    trained_on = torch.tensor([[0.0, 90, 10], [0, 100, 0]])
    figures = held_out.figures(log_probs, happened, trained_on, "ab")
    expected = {"accuracy_a": 0.8, "balanced_accuracy_a": (6 / 8 + 1 / 2) / 2}
    expected |= {"accuracy_b": 1, "balanced_accuracy_b": 1}
    expected |= {
        "balanced_accuracy": 0.625,
        "stays_balanced_accuracy": 0.5,
        "loss": figures["loss"],
    }
    assert figures == pytest.approx(expected)
