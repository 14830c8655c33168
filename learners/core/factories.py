"""A worker builds its policy or its learner here. The driver can import this without torch."""

from typing import TYPE_CHECKING, Any

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext
from playfield.learners.core.config.composed import Config
from playfield.learners.core.initial_weights import InitialWeights
from playfield.learners.core.phase import Phase, check_phases
from playfield.learners.core.registry import algorithm_of
from playfield.replay.common.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from playfield.actors.policy import Policy, PolicyContext
    from playfield.actors.runner import PolicyRunner
    from playfield.learners.core.device import LearnerContext
    from playfield.learners.core.learner import Learner


def make_phases(config: Config, spec: EnvSpec) -> list[Phase]:
    """Return the run's phases, checked, with limiters that have not begun."""
    phases = list(algorithm_of(config).phases(config, spec))
    check_phases(phases, config.offline)
    return phases


def make_network(config: Config, spec: EnvSpec, seed: int) -> "nn.Module":
    """Build the run's network on the CPU, with initial weights that follow from the seed."""
    from torch import nn

    from playfield.learners.core.device import seeded

    with seeded(seed):
        network = algorithm_of(config).network(config, spec)
    _check_type(config, "network", network, nn.Module)
    return network


def make_policy(config: Config, context: "PolicyContext") -> "Policy[Any, Any]":
    """Build the run's policy, with a network of its own in eval mode."""
    from playfield.actors.policy import Policy

    network = make_network(config, context.spec, context.seed).to(context.device).eval()
    policy = algorithm_of(config).policy(config, network, context)
    _check_type(config, "policy", policy, Policy)
    return policy


def make_runner(config: Config, spec: EnvSpec, actor: ActorContext) -> "PolicyRunner":
    """Build the policy of an actor or an evaluation, on the device that the context names."""
    import torch

    from playfield.actors.policy import PolicyContext
    from playfield.actors.runner import PolicyRunner
    from playfield.learners.core.device import DTYPES, set_up

    # A CPU need not have the learner's precision. For one env, setting up bf16's kernels takes
    # longer than they save.
    wished = "fp32" if config.precision == "fp32" or actor.has_one_env else "auto"
    precision = set_up(actor.device, wished, actor.threads)
    if precision == "fp16":  # whose range is too small for weights that were trained in fp32
        precision = "fp32"
    if actor.streams is not None:
        torch.default_generator.manual_seed(actor.seed)  # for plug-ins that draw from it
        if actor.gpu:
            torch.cuda.manual_seed(actor.seed)
    context = PolicyContext(spec, actor.seed, torch.device(actor.device), DTYPES[precision])
    return PolicyRunner(make_policy(config, context), actor)


def make_learner(
    config: Config, context: "LearnerContext", initial: InitialWeights | None = None
) -> "Learner[Any, Any]":
    """Build the run's learner. All learners of a run start with the same weights."""
    from playfield.learners.core.learner import Learner

    network = make_network(config, context.spec, context.seed).to(context.device)
    if initial:  # before the learner copies the network, as it may for a target
        initial.load_into(network)
        if initial.state is not None:
            algorithm_of(config).load_statistics(network, initial.state)
    learner = algorithm_of(config).learner(config, network, context)
    _check_type(config, "learner", learner, Learner)
    return learner


def _check_type(config: Config, method: str, made: object, expected: type) -> None:
    if not isinstance(made, expected):
        raise InputError(
            f"algo = {config.algo!r}: its {method}() should return a {expected.__name__}, "
            f"and not a {type(made).__name__}"
        )
