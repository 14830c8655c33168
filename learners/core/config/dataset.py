"""The settings of algorithms that learn from a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from playfield.actors.config import Count
from playfield.learners.core.config.sections import NetworkConfig, Place
from playfield.replay.datasets.dataset import Dataset, Selection

if TYPE_CHECKING:
    from playfield.replay.datasets.parts import Entry


class DatasetConfig(NetworkConfig):
    """Dataset"""

    resume_settings: ClassVar[tuple[str, ...]] = (*NetworkConfig.resume_settings, "dataset")

    dataset: Place = None
    """The episodes to learn from, which also give the env. Without it, some are recorded first."""
    first_episodes: Count | None = Field(None, ge=1)
    """Use only this many, the oldest."""
    hold_out_every: Count = Field(20, ge=0)
    """One episode in this many is scored and never trained on; 0 trains on all."""
    top_episodes: Count | None = Field(None, ge=1)
    """Use only this many, those with the highest scores."""
    top_percent: float = Field(100, gt=0, le=100)
    """Use only this percentage of the episodes, those with the highest scores."""

    @property
    def selection(self) -> Selection:
        return Selection(**self.model_dump(include={field.name for field in fields(Selection)}))

    def fitted_to(self, episodes: "Sequence[Entry]") -> dict[str, Any]:
        """Values for the automatic settings that follow from the training episodes."""
        return {}

    def fitted_on(self, dataset: Dataset) -> dict[str, Any]:
        return self.fitted_to([each.entry for each in dataset.split(self.selection)[0]])

    def remarks_on(self, returns: Sequence[float]) -> list[str]:
        """What a user should know about training episodes with these returns."""
        return []

    def remarks_on_labels(self, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """What a user should know about the learner's labels of the episodes."""
        return []

    @model_validator(mode="after")
    def _check_dataset(self) -> Self:
        if self.hold_out_every == 1:
            raise ValueError("hold_out_every = 1 leaves no episode to train on")
        if self.record and self.offline:
            raise ValueError("record keeps a run's training games, and offline training plays none")
        return self


class OfflineConfig(DatasetConfig):
    """Without a dataset"""

    source: ClassVar[dict[str, Any]]  # the run whose games are then the dataset

    source_steps: Count | None = Field(None, ge=1, le=10**12)
    """Environment steps to record first; auto is the algorithm's choice."""

    @property
    def offline(self) -> bool:
        return True


class FinetuneConfig(OfflineConfig):
    """Online fine-tuning"""

    inherited: ClassVar[tuple[str, ...]]  # the settings that the weights depend on

    finetune: Place = None
    """Go on from this run's latest checkpoint, learning also from the agent's own games."""
    capacity: Count = Field(30_000, ge=1, le=10**10)
    """Steps of those games that the replay holds, the newest."""
    replay_ratio: float = Field(3, gt=0, le=10_000)
    """Steps trained on for each new step."""
    online_share: float = Field(0.75, gt=0, le=1)
    """The share of each batch that comes from the replay once it is full; the rest is dataset."""
    explore_temperature: float = Field(0.5, ge=0.01, le=100)
    """The temperature at which actors play those games."""
    gamma: float = Field(0.97, ge=0, le=1)
    """Discount per step of the rewards that judge each of their actions."""
    relabelled_share: float = Field(0.1, ge=0, le=1)
    """The share of their windows that is learned as a dataset's are, under the returns achieved.
    Of the rest, only the actions that did better than usual are, under the returns asked for."""

    @property
    def offline(self) -> bool:
        return self.finetune is None

    @property
    def parent(self) -> str | None:
        return self.finetune
