"""A saved run's agent is loaded into the caller's own process."""

from collections.abc import Mapping
from typing import Any

import torch

from playfield.actors import seeds
from playfield.actors.agent import Agent
from playfield.actors.envs.make import probe
from playfield.actors.interfaces import ActorContext
from playfield.actors.policy import PolicyContext
from playfield.actors.runner import PolicyRunner
from playfield.cluster.run.plugin_check import blaming_plugins
from playfield.cluster.run.saved import open_run
from playfield.cluster.tasks.evaluate import check_episodes
from playfield.learners.core.checkpoint import Checkpoint
from playfield.learners.core.config.composed import Config
from playfield.learners.core.factories import make_policy
from playfield.learners.core.registry import algorithm_of
from playfield.replay.common.errors import InputError, fitting


def load_agent(
    place: str, name: str, device: str | torch.device, seed: int, changes: Mapping[str, Any]
) -> Agent:
    """Return the agent of a run's checkpoint, in fp32, with these `changes` to how it plays."""
    check_episodes(1, seed)
    checkpoint, config = open_run(place, name, changes, learner=True)
    return Agent(config, load_runner(checkpoint, config, device, seed))


def load_runner(
    checkpoint: Checkpoint, config: Config, device: str | torch.device, seed: int
) -> PolicyRunner:
    """Return the checkpoint's policy in fp32, with its weights loaded."""
    spec, _ = probe(config)
    context = PolicyContext(spec, seeds.derive(seed, "evaluation policy"), _usable(device))
    with blaming_plugins(config):
        policy = make_policy(config, context)
    runner = PolicyRunner(policy, ActorContext(context.seed, threads=1))
    with checkpoint.loading(), fitting():
        runner.load(checkpoint.read("weights"))
        algorithm_of(config).load_statistics(policy.network, checkpoint.read("learner"))
    return runner


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:  # torch raises each of these
        reason = str(error).partition("\n")[0]
        raise InputError(f"device = {device!r}: {reason}") from error
