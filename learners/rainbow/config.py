"""These are Rainbow's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from typing_extensions import override

from playfield.actors.settings import Count, Mark
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError

COSINES = 64  # that embed one of IQN's fractions


class RainbowConfig(Config):
    """These are Rainbow's own settings."""

    double: bool = True
    """The online net picks the next action, and the target net values it. Munchausen picks none."""
    pick_from_target_features: bool = False
    """The online streams pick it from the target net's features, which saves a pass."""
    dueling: bool = True
    """Separate value and advantage streams."""
    noisy: bool = True
    """Explore with noisy layers. Without them, actors are epsilon-greedy as in Ape-X."""
    distributional: bool = True
    """Learn a distribution of returns (C51). Without it, the loss is Huber's."""
    prioritized: bool = True
    """Sample by priority. Without it, uniformly."""
    n_step: Count = Field(7, ge=1, le=100)
    """Steps of reward before bootstrapping; 1 turns multi-step returns off."""
    gamma: float = Field(0.98, ge=0, le=1)
    """Discount per step."""

    munchausen: Annotated[float, Mark.ADDED] = Field(0, ge=0, le=1)
    """Weight of the policy's log-probability in the reward (Munchausen RL); 0 for none."""
    munchausen_temperature: Annotated[float, Mark.ADDED] = Field(0.03, ge=1e-6, le=1e3)
    """The temperature of that softmax policy, in the network's unit."""
    quantiles: Annotated[Count, Mark.ADDED] = Field(0, ge=0, le=256)
    """Learn the distribution by this many quantiles at random fractions (IQN); 0 takes atoms."""

    stream_units: Count = Field(0, ge=0, le=8192)
    """A hidden layer in each stream; 0 for none."""
    atoms: Count = Field(31, ge=2, le=1001)
    """Points of the return distribution."""
    atom_spacing: Literal["even", "sinh"] = "sinh"
    """`sinh` is fine near zero and coarse far out, which suits any size of reward."""
    normalize_values: bool = True
    """Learn values in a unit that follows the size of the returns. Clipped rewards need none, and
    a given `value_min` or `value_max` is in the rewards' own."""
    value_min: float | None = Field(None, ge=-1e9, le=1e9)
    """The lowest atom; auto is minus the highest."""
    value_max: float | None = Field(None, ge=-1e9, le=1e9)
    """The highest atom; auto suits the rewards."""
    noise_sigma: float = Field(0.25, gt=0)
    """Initial scale of the noisy layers."""
    noisy_targets: bool = True
    """Keep the noise on when picking and valuing the next action."""
    epsilon: float | None = Field(None, ge=0, le=1)
    """Share of random actions; auto is 0 with noisy layers, else 0.4 to 0.4^8 over the envs."""
    epsilon_decay_fraction: Annotated[float, Mark.ADDED] = Field(0, ge=0, le=1)
    """Over this fraction of the budget, that share falls linearly from 1 to its value."""
    eval_epsilon: float = Field(0.001, ge=0, le=1)
    """Share of random actions in evaluation, where the noise is off."""

    capacity: Annotated[Count, Mark.RESUMABLE] = Field(200_000, ge=1, le=2_000_000_000)
    """Frames in the replay, over all shards."""
    warmup_steps: Count = Field(5_000, ge=0)
    """Steps of random play before learning."""
    replay_ratio: float = Field(4, ge=0.001, le=10_000)
    """Samples trained for each new step."""
    priority_alpha: float = Field(0.5, ge=0, le=1)
    """Items are drawn in proportion to their priority to this power."""
    priority_beta: float = Field(0.4, ge=0, le=1)
    """Strength of the importance weights at the start."""
    final_priority_beta: float = Field(1, ge=0, le=1)
    """Their final strength."""
    priority_beta_steps: Count | None = Field(None, ge=1)
    """The step at which they reach it; auto is the end of the budget."""
    actor_priorities: bool = False
    """A new item's priority is the actor's TD error, and not the highest so far."""

    batch_size: Annotated[Count, Mark.SPLIT] = Field(64, ge=1, le=16_384)
    """Samples in one update."""
    weight_decay: Annotated[float, Mark.ADDED] = Field(0, ge=0, le=10)
    """Each update shrinks the weights by this times the learning rate, as in AdamW."""
    target_sync_updates: Count = Field(100, ge=1)
    """Updates between copies of the online net to the target net."""
    rate_decay_per_sync: float | None = Field(None, gt=0, le=1)
    """Multiply the learning rate by this at each copy, in place of its linear decay and down to the
    same final value."""

    @property
    def has_atoms(self) -> bool:
        """Tell whether the network predicts probabilities of fixed returns, and not values."""
        return self.distributional and not self.quantiles

    def adapts_unit(self, clip_rewards: bool) -> bool:
        """Tell whether the unit of the network's values follows the returns."""
        range_given = self.value_min is not None or self.value_max is not None
        return self.normalize_values and not clip_rewards and not range_given

    @override
    def count_head_weights(self, features: int, actions: int) -> int:
        streams = 2 if self.dueling else 1
        atoms = self.atoms if self.has_atoms else 1
        outputs = atoms * (actions + 1 if self.dueling else actions)
        weights = streams * features * self.stream_units + (self.stream_units or features) * outputs
        embedding = COSINES * features if self.quantiles else 0
        return embedding + (2 * weights if self.noisy else weights)

    def value_range(self, clip_rewards: bool) -> tuple[float, float]:
        """Return the lowest and the highest value that the network is to predict, in its unit."""
        is_wide = self.has_atoms and self.atom_spacing == "sinh"
        narrow = clip_rewards or (self.adapts_unit(clip_rewards) and not is_wide)
        default_high = 10 if narrow else 500
        high = default_high if self.value_max is None else self.value_max
        low = -high if self.value_min is None else self.value_min
        if low >= high:
            raise InputError(f"value_min ({low:g}) must be below value_max ({high:g})")
        return low, high

    @model_validator(mode="after")
    def _check_rainbow(self) -> Self:
        if self.actor_priorities and self.distributional:
            raise ValueError("actor_priorities are TD errors, so they need --no-distributional")
        if self.quantiles and not self.distributional:
            raise ValueError(
                "quantiles are a distribution; give --distributional, or --quantiles 0"
            )
        return self
