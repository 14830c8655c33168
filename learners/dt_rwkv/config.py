"""These are DT-RWKV's settings and presets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator
from typing_extensions import override

from playfield.actors.settings import Count, Mark
from playfield.learners.core.config.dataset import OfflineConfig
from playfield.learners.core.config.sections import Place
from playfield.replay.datasets.dataset import Selection

if TYPE_CHECKING:
    from playfield.replay.datasets.parts import Entry
    from playfield.replay.spec import ObsSpec

MAX_BATCH_STEPS = 65_536
LARGEST_RETURN = 21  # after scaling, as on Pong, which the network's initial weights suit


class FinetuneConfig(OfflineConfig):
    """These settings fine-tune a trained agent on its own episodes."""

    finetune: Place = None
    """Go on from this run's latest checkpoint, learning also from the agent's own episodes."""
    capacity: Annotated[Count, Mark.RESUMABLE] = Field(30_000, ge=1, le=10**10)
    """Steps of those episodes that the replay holds, the newest."""
    replay_ratio: float = Field(3, gt=0, le=10_000)
    """Steps trained on for each new step."""
    online_share: float = Field(0.75, gt=0, le=1)
    """The share of each batch that comes from the replay once it is full; the rest is dataset."""
    explore_temperature: float = Field(0.5, ge=0.01, le=100)
    """The temperature at which actors play those episodes."""
    gamma: float = Field(0.97, ge=0, le=1)
    """Discount per step of the rewards that judge each of their actions."""
    relabelled_share: float = Field(0.1, ge=0, le=1)
    """The share of their windows that is learned as a dataset's are, under the returns achieved.
    Of the rest, only the actions that did better than usual are, under the returns asked for."""

    @property
    @override
    def offline(self) -> bool:
        return self.finetune is None

    @property
    @override
    def parent(self) -> str | None:
        return self.finetune


class DecisionConfig(FinetuneConfig):
    """These are DT-RWKV's own settings."""

    target_return: Annotated[float | None, Mark.PLAY, Mark.FITTED] = Field(None, ge=-1e12, le=1e12)
    """The return that the agent is asked for; auto is the dataset's highest."""
    temperature: Annotated[float, Mark.PLAY] = Field(1, ge=0, le=100)
    """Logits are divided by this before an action is drawn; 0 takes the likeliest."""

    blocks: Annotated[Count, Mark.INHERITED] = Field(2, ge=1, le=64)
    """RWKV blocks."""
    width: Annotated[Count, Mark.INHERITED] = Field(64, ge=2, le=4096)
    """Channels of a token."""
    window_steps: Annotated[Count, Mark.INHERITED] = Field(10, ge=1, le=1024)
    """Steps in one training sequence, and the most that the agent remembers."""
    longest_steps: Annotated[Count | None, Mark.INHERITED] = Field(None, ge=1, le=10**7)
    """Later steps of an episode get the timestep of this one; auto is the dataset's longest."""
    steps_per_timestep: Annotated[Count, Mark.INHERITED] = Field(1, ge=1, le=10**7)
    """Steps of an episode that share one embedding of the timestep."""
    return_unit: Annotated[float | None, Mark.INHERITED] = Field(None, gt=0)
    """The network sees returns in these units; auto makes the dataset's largest 21."""
    use_return: Annotated[bool, Mark.INHERITED] = True
    """Show the network the return-to-go. Without it, this is behaviour cloning."""
    small_weights: bool = False
    """Initialise weights with a standard deviation of 0.02, which is slower to use the return."""

    batch_size: Annotated[Count, Mark.SPLIT] = Field(32, ge=1, le=MAX_BATCH_STEPS)
    """Windows in one update."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The share of the tokens' channels that training drops."""
    logit_penalty: float = Field(0, ge=0)
    """Weight of the largest logit's square in the loss; RWKV's is 5e-5."""
    warmup_updates: Count = Field(0, ge=0)
    """The learning rate rises from zero over this many, which fine-tuning does not repeat."""
    final_rate_fraction: float = Field(0.1, ge=0, le=1)
    """Over the budget the learning rate falls to this share of itself, along half a cosine."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """Adam's epsilon."""
    max_grad_norm: float | None = Field(1, gt=0)
    """Clip the gradient to this norm; none does not clip."""

    @property
    @override
    def selection(self) -> Selection:
        return replace(super().selection, needs_returns=True)

    @override
    def fitted_to(self, episodes: "Sequence[Entry]") -> dict[str, Any]:
        returns = [episode.total_reward for episode in episodes]
        unit = max(map(abs, returns)) / LARGEST_RETURN
        return {
            "target_return": max(returns),
            "return_unit": unit if unit > 0 else 1,
            "longest_steps": max(episode.steps for episode in episodes),
        }

    @override
    def remarks_on(self, returns: Sequence[float]) -> list[str]:
        low, high = min(returns), max(returns)
        if low == high:
            return ["All episodes have the same return, so a target cannot tell good play from bad"]
        if self.target_return is not None and not low <= self.target_return <= high:
            return [f"No episode has shown the agent how to reach {self.target_return:g}"]
        return []

    @override
    def lr_at(self, progress: float) -> float:
        left = (1 + math.cos(math.pi * min(progress, 1))) / 2
        return self.learning_rate * (left + (1 - left) * self.final_rate_fraction)

    @override
    def count_head_weights(self, features: int, actions: int) -> int:
        timesteps = (self.longest_steps or 0) // self.steps_per_timestep
        return self.width * (features + timesteps + 2 * actions + 13 * self.blocks * self.width)

    @override
    def cpu_speed(self, obs: "ObsSpec") -> float:
        multiplications = 3 * 13 * self.blocks * self.width**2
        return 1 / (0.5 / super().cpu_speed(obs) + multiplications / 8e9)

    @model_validator(mode="after")
    def _check_decision(self) -> Self:
        if self.batch_size * self.window_steps > MAX_BATCH_STEPS:
            raise ValueError(f"batch_size x window_steps is above {MAX_BATCH_STEPS:,}")
        return self


PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "steps": 9_000,
        "learning_rate": 2.5e-3,
        "warmup_updates": 100,
        "steps_per_timestep": 50,
        "temperature": 0.25,
        "publish_every_updates": 16,
        "save_every_minutes": 5,
        "eval_episodes": 3,
    },
    "cluster": {
        "steps": 50_000,
        "tower": "nature",
        "hidden_units": 512,
        "blocks": 6,
        "width": 256,
        "window_steps": 30,
        "steps_per_timestep": 50,
        "batch_size": 128,
        "learning_rate": 6e-4,
        "warmup_updates": 500,
        "save_every_minutes": 5,
    },
    "reference": {
        "steps": 20_000,
        "tower": "nature",
        "center_inputs": False,
        "hidden_units": 0,
        "blocks": 12,
        "width": 512,
        "window_steps": 50,
        "batch_size": 128,
        "learning_rate": 6e-4,
        "small_weights": True,
        "logit_penalty": 5e-5,
        "target_return": 20,
    },
    "finetune": {
        "steps": 240_000,
        "envs_per_actor": 4,
        "learning_rate": 2e-4,
        "publish_every_updates": 16,
        "save_every_minutes": 5,
        "eval_episodes": 3,
    },
}
