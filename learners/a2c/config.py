"""These are A2C's settings and presets. The defaults are the `plain` preset."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from playfield.actors.settings import Count, Mark
from playfield.learners.core.config.composed import Config

MAX_BATCH_STEPS = 65_536


class A2CConfig(Config):
    """These are A2C's own settings."""

    envs_per_actor: Annotated[Count, Mark.SPLIT] = Field(16, ge=1, le=1024)
    """Envs that one actor steps as a batch, and so the width of a rollout."""
    rollout_steps: Count = Field(8, ge=1, le=4096)
    """Steps of each env in one rollout."""
    rollouts_per_update: Count = Field(1, ge=1, le=4096)
    """Rollouts, of `envs_per_actor` envs each, in one update."""
    max_lag_updates: Count = Field(5, ge=0, le=1024)
    """Updates by which the weights that played a rollout may trail; 0 is synchronous A2C."""
    gamma: float = Field(0.99, ge=0, le=1)
    """Discount per step."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """From one-step advantages at 0 to whole-rollout returns at 1."""
    value_weight: float = Field(0.5, ge=0)
    """Weight of the squared value error in the loss."""
    entropy_weight: float = Field(0.01, ge=0)
    """Weight of the entropy bonus in the loss."""
    normalize_returns: bool = True
    """Scale large returns down to about 1, so that one setting suits any size of reward."""
    normalize_advantages: bool = False
    """Give each update's advantages a mean of 0 and a standard deviation of 1."""
    normalize_minibatches: Annotated[bool, Mark.ADDED] = False
    """Normalise the advantages of each minibatch on their own, as Stable-Baselines3 does."""

    passes: Count = Field(1, ge=1, le=100)
    """Times that each step is trained on."""
    minibatch_size: Annotated[Count | None, Mark.SPLIT] = Field(None, ge=1, le=MAX_BATCH_STEPS)
    """Steps in one gradient step; auto takes the whole update at once."""
    clip_ratio: float = Field(0.2, gt=0)
    """With several gradient steps in an update, PPO's bound on the change of a probability."""
    learning_rate: float = Field(7e-4, gt=0)
    """Adam's learning rate."""
    max_grad_norm: float | None = Field(0.5, gt=0)
    """Clip the gradient to this norm; none does not clip."""
    eval_greedy: bool = False
    """Evaluate with the likeliest action, and not a sampled one."""

    @property
    def batch_steps(self) -> int:
        """Return the number of steps in one update."""
        return self.rollouts_per_update * self.envs_per_actor * self.rollout_steps

    @model_validator(mode="after")
    def _check_a2c(self) -> Self:
        if self.batch_steps > MAX_BATCH_STEPS:
            raise ValueError(
                f"rollouts_per_update x envs_per_actor x rollout_steps is above {MAX_BATCH_STEPS:,}"
            )
        return self


_NATURE: dict[str, Any] = {
    "steps": 10_000_000,
    "tower": "nature",
    "center_inputs": False,
    "hidden_units": 512,
    "layer_norm": False,
    "normalize_returns": False,
    "fire_on_reset": True,
    "max_lag_updates": 0,
    "envs_per_actor": 8,
}

_PPO_PAPER = _NATURE | {
    "rollout_steps": 128,
    "passes": 4,
    "minibatch_size": 256,
    "clip_ratio": 0.1,
    "normalize_minibatches": True,
    "learning_rate": 2.5e-4,
    "rate_decay_start": 0,
    "final_rate_fraction": 0,
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "steps": 600_000,
        "rollout_steps": 64,
        "max_lag_updates": 2,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "normalize_advantages": True,
        "passes": 3,
        "minibatch_size": 128,
        "clip_ratio": 0.1,
        "learning_rate": 4e-4,
        "save_every_minutes": 3,
        "eval_episodes": 5,
    },
    "plain": {"steps": 1_200_000, "save_every_minutes": 3, "eval_episodes": 5},
    "cluster": {
        "steps": 50_000_000,
        "tower": "nature",
        "hidden_units": 512,
        "rollout_steps": 16,
        "rollouts_per_update": 4,
        "max_lag_updates": 15,
        "learning_rate": 5e-4,
        "save_every_minutes": 10,
    },
    "reference": _NATURE
    | {
        "env": "SpaceInvadersNoFrameskip-v4",
        "rollout_steps": 256,
        "gae_lambda": 1,
        "minibatch_size": 64,
        "learning_rate": 1e-4,
        "final_rate_fraction": 1,
    },
    "ppo": _PPO_PAPER,
}

PPO_PRESETS: dict[str, dict[str, Any]] = {
    "quick": PRESETS["quick"],
    "cluster": PRESETS["cluster"]
    | {
        "rollout_steps": 64,
        "max_lag_updates": 3,
        "normalize_advantages": True,
        "passes": 3,
        "minibatch_size": 512,
        "clip_ratio": 0.1,
        "learning_rate": 4e-4,
    },
    "paper": _PPO_PAPER,
}
