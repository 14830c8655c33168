"""Algorithms that learn from a dataset have these settings."""

from typing import Annotated, Self

from pydantic import Field, model_validator
from typing_extensions import override

from playfield.actors.settings import Count, Mark
from playfield.learners.core.config.composed import Config
from playfield.learners.core.config.sections import Place
from playfield.replay.datasets.dataset import Selection


class DatasetConfig(Config):
    """These settings choose a dataset, and the episodes of it to learn from."""

    dataset: Annotated[Place, Mark.RESUMABLE] = None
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
    @override
    def dataset_place(self) -> str | None:
        return self.dataset

    @property
    @override
    def selection(self) -> Selection:
        return Selection(
            self.first_episodes, self.hold_out_every, self.top_episodes, self.top_percent
        )

    @model_validator(mode="after")
    def _check_dataset(self) -> Self:
        if self.hold_out_every == 1:
            raise ValueError("hold_out_every = 1 leaves no episode to train on")
        if self.record and self.offline:
            raise ValueError(
                "record keeps a run's training episodes, and offline training plays none"
            )
        return self


class OfflineConfig(DatasetConfig):
    """A run with these settings has no actors, and makes a dataset first if it is given none."""

    source_steps: Count | None = Field(None, ge=1, le=10**12)
    """Environment steps to record first; auto is the algorithm's choice."""

    @property
    @override
    def offline(self) -> bool:
        return True
