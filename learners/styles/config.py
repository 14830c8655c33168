"""These are the settings and presets of `styles`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from typing_extensions import override

from playfield.actors.settings import Count, Mark
from playfield.learners.styles.teacher import TeacherConfig
from playfield.replay.common.errors import InputError

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.replay.datasets.parts import Entry

MAX_BATCH_STEPS = 16_384


class StylesConfig(TeacherConfig):
    """These are Styles' own settings."""

    style: Annotated[Count | None, Mark.PLAY] = Field(None, ge=0)
    """The head that plays, counted from 0; auto lets each play all the episodes."""
    stage: Annotated[Count | None, Mark.PLAY] = Field(None, ge=1, le=2)
    """The stage whose heads play; auto is the latest."""
    temperature: Annotated[float, Mark.PLAY] = Field(1, ge=0, le=100)
    """Logits are divided by this before an action is drawn; 0 takes the likeliest."""

    heads: Count = Field(3, ge=1, le=32)
    """Styles to learn."""
    rank: Count = Field(9, ge=1, le=512)
    """Rank of the terms that each head adds to the two shared layers."""
    hidden_units: Count = Field(256, ge=1, le=8192)
    """Units between the two shared layers."""
    group_steps: Count = Field(32, ge=1, le=MAX_BATCH_STEPS)
    """Steps of one episode that share a style vector."""
    groups_per_update: Annotated[Count, Mark.SPLIT] = Field(5, ge=1, le=MAX_BATCH_STEPS)
    """Groups in one update."""
    posterior: Literal["product", "sum"] = "product"
    """How a group's likelihoods make its style vector. The product is the true posterior."""
    least_share: float = Field(0.25, ge=0, lt=1)
    """A head that gets less than this part of an even share of the groups is handed more."""
    weight_decay: float = Field(1e-5, ge=0)
    """Adam's L2 penalty."""
    epochs: Annotated[Count | None, Mark.BUDGET] = Field(None, ge=1, le=10**6)
    """Passes over the dataset in the first stage. Replaces the preset's steps."""
    first_stage_share: float = Field(0.5, gt=0, le=1)
    """The share of the budget that fits the mixture. The rest weighs actions by advantage."""

    advantage_temperature: float = Field(1, gt=0)
    """A step's weight is the softmax, over its group, of its advantage divided by this."""
    normalize_advantages: bool = True
    """Give each update's advantages a standard deviation of 1, whatever the rewards' size."""
    advantage_steps: Count | None = Field(None, ge=1, le=1000)
    """Steps of reward in an advantage from state values; auto is 1 with a teacher, else 12."""
    gamma: float = Field(0.98, ge=0, lt=1)
    """Discount per step of the values that are fitted without a teacher."""
    value_weight: float = Field(0.5, ge=0)
    """Weight of their squared error in the first stage's loss."""
    return_unit: float | None = Field(None, gt=0)
    """The unit of those values; auto makes the best episode's about 1."""

    action_delay_steps: Count = Field(0, ge=0, le=32)
    """Learn each action from the frames this many steps before it: the player's reaction time."""
    merge_frames: bool = False
    """See the brightest value of each pixel in the stack, and not the stack."""
    shift_pixels: Count = Field(0, ge=0, le=32)
    """Augmentation: move each image by up to this many."""
    rotation_degrees: float = Field(0, ge=0, le=45)
    """Augmentation: turn it by up to this."""
    brightness: float = Field(0, ge=0, le=1)
    """Augmentation: change its brightness by up to this share."""
    shadow: float = Field(0, ge=0, le=1)
    """Augmentation: darken it beyond a random line, by up to this share."""
    mirror: bool = False
    """Augmentation: flip half of the images, and swap left and right in their actions."""

    @property
    def batch_steps(self) -> int:
        """Return the number of steps in one update."""
        return self.group_steps * self.groups_per_update

    @property
    def horizon(self) -> int:
        """Return the steps of reward in an advantage. With a teacher's values, one is enough."""
        return self.advantage_steps or (1 if self.teacher else 12)

    @property
    @override
    def players(self) -> int:
        return self.heads if self.style is None else 1

    @property
    def augments(self) -> bool:
        """Tell whether any augmentation is on."""
        changes = self.shift_pixels, self.rotation_degrees, self.brightness, self.shadow
        return self.mirror or any(changes)

    @override
    def count_weights(self, spec: "EnvSpec") -> int:
        return 2 * super().count_weights(spec)  # a network for each stage

    @override
    def fitted_to(self, episodes: "Sequence[Entry]") -> dict[str, Any]:
        reward_per_step = max(abs(episode.total_reward) / episode.steps for episode in episodes)
        horizon = min(1 / (1 - self.gamma), max(episode.steps for episode in episodes))
        unit = reward_per_step * horizon
        fitted: dict[str, Any] = {"return_unit": unit if unit > 0 else 1}
        if self.epochs:
            groups = sum(math.ceil(episode.steps / self.group_steps) for episode in episodes)
            fitted["steps"] = math.ceil(
                self.epochs * groups / self.groups_per_update / self.first_stage_share
            )
        return fitted

    @override
    def remarks_on(self, returns: Sequence[float]) -> list[str]:
        if len(returns) < self.heads:
            return [f"{self.heads} styles cannot be told apart in so few episodes"]
        return []

    @override
    def remarks_on_labels(self, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        counts = Counter(row["style"] for row in rows)
        shares = ", ".join(f"{counts[head]:,} of style {head}" for head in range(self.heads))
        unused = [head for head in range(self.heads) if not counts[head]]
        return [f"episodes.csv has {shares}"] + [
            f"No episode is most like style {head}; the dataset may hold fewer than {self.heads}"
            for head in unused
        ]

    def check_against(self, spec: "EnvSpec") -> None:
        """Refuse settings that this env's views or actions do not allow."""
        images = [view for view in spec.obs.views if view.is_image]
        all_bytes = len(images) > 0 and all(view.is_bytes for view in images)
        if (self.augments or self.merge_frames) and not all_bytes:
            raise InputError(
                "augmentation and merge_frames need images, and none that is binary or of floats; "
                "--image-bytes records floats as bytes"
            )
        if self.mirror:
            mirrored_actions(spec)

    @model_validator(mode="after")
    def _check_styles(self) -> Self:
        if self.batch_steps > MAX_BATCH_STEPS:
            raise ValueError(f"group_steps x groups_per_update is above {MAX_BATCH_STEPS:,}")
        if self.style is not None and self.style >= self.heads:
            raise ValueError(f"style = {self.style}: should be from 0 to {self.heads - 1}")
        return self


def mirrored_actions(spec: "EnvSpec") -> list[int]:
    """Return for each action the one with left and right swapped."""
    names = [frozenset(name.split()) for name in spec.action_names]
    swapped = [frozenset(_swap_sides(name).split()) for name in spec.action_names]
    if names == swapped or not set(swapped) <= set(names):
        raise InputError("mirror needs an env whose actions are named, with a LEFT for each RIGHT")
    return [names.index(each) for each in swapped]


def _swap_sides(name: str) -> str:
    return "LEFT".join(part.replace("LEFT", "RIGHT") for part in name.split("RIGHT"))


_INVADERS = "SpaceInvadersNoFrameskip-v4"
# No preset clips the gradient, which would undo the weight of a rare action that did well.
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "env": _INVADERS,
        "steps": 2_000,
        "groups_per_update": 8,
        "group_steps": 16,
        "advantage_temperature": 0.25,
        "hold_out_every": 5,
        "save_every_minutes": 10,
    },
    "cluster": {
        "env": _INVADERS,
        "steps": 40_000,
        "tower": "nature",
        "hidden_units": 512,
        "groups_per_update": 16,
        "learning_rate": 5e-4,
        "hold_out_every": 10,
        "save_every_minutes": 5,
    },
    "reference": {
        "env": _INVADERS,
        "epochs": 5,
        "tower": "nature",
        "hidden_units": 512,
        "center_inputs": False,
        "layer_norm": False,
        "grayscale": False,
        "frame_stack": 3,
        "all_actions": True,
        "normalize_advantages": False,
        "final_rate_fraction": 1,
        "adam_epsilon": 1e-8,
        "hold_out_every": 10,
    },
}
