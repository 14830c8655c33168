"""A policy chooses actions with a network. Actors, evaluation and loaded agents all use it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.export.draws import draws_in_use, exports_no_draw
from playfield.actors.interfaces import PolicyOutput, TimeStep
from playfield.kernels.capture import drawn, varying

AnyConfig = TypeVar("AnyConfig", bound=EnvConfig)
AnyNetwork = TypeVar("AnyNetwork", bound=nn.Module)
PolicyState = dict[str, Tensor]  # what a policy carries from step to step; each is (N, ...)


class Exploration(NamedTuple):
    """These facts decide how much a policy should explore."""

    training: bool = False  # false in evaluation and in a loaded agent
    progress: float = 1  # the fraction of the budget that has been used
    has_weights: bool = True  # false until the learner's first weights have arrived
    position: Tensor | None = None  # in training, (N,): each env's place among all, from 0 to 1


@dataclass(frozen=True)
class PolicyContext:
    """This is what the runtime tells a policy."""

    spec: EnvSpec
    seed: int
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    dtype: torch.dtype = torch.float32  # the fastest precision that the run allows here


class Policy(Generic[AnyConfig, AnyNetwork]):
    """This is the base of all policies. A subclass defines `act`.

    The network is in eval mode, and the runtime copies new weights into it. No gradient is kept.
    """

    players: tuple[str, ...] = ()  # if it holds several, each of which is evaluated
    needs_reward = False  # whether it reads `timestep.reward`, which an agent must then be given
    narrates = False  # whether videos show what `narrate` draws

    def __init__(self, config: AnyConfig, network: AnyNetwork, context: PolicyContext) -> None:
        self.config = config
        self.network = network
        self.context = context
        self.rng = np.random.default_rng(context.seed)  # which draws alike on every device

    def initial_state(self, count: int) -> PolicyState:
        """Return the state of `count` envs that have not begun."""
        return {}

    def act(
        self, timestep: TimeStep[Tensor], state: PolicyState, exploration: Exploration
    ) -> PolicyOutput[Tensor]:
        """Choose an action for each env. A policy with a state forgets it where `is_first`."""
        raise NotImplementedError(f"{type(self).__name__} should define act()")

    def outputs(self, timestep: TimeStep[Tensor], state: PolicyState) -> dict[str, Tensor]:
        """Return what `act` would base its choice on, by name, for `agent.outputs`."""
        outputs = self.network(timestep.obs)
        if isinstance(outputs, tuple):
            return {f"output_{number}": each for number, each in enumerate(outputs)}
        return outputs if isinstance(outputs, dict) else {"output": outputs}

    def on_new_weights(self) -> None:
        """React to the weights that have just been copied into the network."""

    def initial_state_of(self, player: int) -> PolicyState:
        """Return the state of one env in which this one of the `players` is to act."""
        return self.initial_state(1)

    def narrate(
        self, screen: np.ndarray, timestep: TimeStep[Tensor], state: PolicyState
    ) -> np.ndarray:
        """Return the picture to show for one env, whose last action left this state."""
        return screen

    def random_actions(self, count: int) -> Tensor:
        """Draw `count` actions uniformly."""
        return self.draw(lambda rng: rng.integers(self.context.spec.num_actions, size=count))

    def epsilon_greedy(self, q_values: Tensor, epsilon: float | Tensor) -> Tensor:
        """Take the best action of each row (N, A), or with probability `epsilon` a random one."""
        if exports_no_draw(epsilon):
            return q_values.argmax(1)
        count = len(q_values)
        random_actions = self.random_actions(count)
        explores = self.draw(lambda rng: rng.random(count)) < varying(epsilon)
        return torch.where(explores, random_actions, q_values.argmax(1))

    def sample(self, logits: Tensor, temperature: float = 1) -> Tensor:
        """Draw an action for each row (N, A) by softmax(logits / temperature); at 0 the likeliest.

        The largest logit after Gumbel noise is such a draw.
        """
        if exports_no_draw(temperature):
            return logits.argmax(1)
        shape = tuple(logits.shape)
        return (logits + temperature * self.draw(lambda rng: rng.gumbel(size=shape))).argmax(1)

    def draw(self, draw: Callable[[np.random.Generator], np.ndarray]) -> Tensor:
        """Return `draw(self.rng)` on the device, in a way that a captured graph can repeat."""
        if stand_in := draws_in_use():
            return cast(Tensor, draw(cast(np.random.Generator, stand_in)))
        return drawn(self.rng, draw, self.context.device)
