"""A run's config is all of its sections together, with flat names."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from playfield.actors.config import EnvConfig
from playfield.actors.settings import Mark
from playfield.learners.core.config.sections import NetworkConfig, OptimizerConfig, RunConfig
from playfield.learners.nets.towers import TOWERS, VECTOR_FEATURES
from playfield.replay.common import plugins
from playfield.replay.datasets.dataset import Selection

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.learners.core.checkpoint import Counters
    from playfield.replay.datasets.parts import Entry
    from playfield.replay.spec import ObsSpec

# Other towers count as 1,000.
_SAMPLES_PER_SECOND = {
    "tiny": 4_000,
    "compact": 4_000,
    "small": 3_000,
    "impala": 60,
    "residual": 8,
}


class Config(OptimizerConfig, NetworkConfig, RunConfig, EnvConfig):
    """Every algorithm has these settings. A subclass adds its own, each of which becomes a flag."""

    @classmethod
    def resumable(cls) -> tuple[str, ...]:
        """Return the settings that `resume` may change."""
        return (*cls.marked(Mark.RESUMABLE), *cls.marked(Mark.PLACEMENT))

    @property
    def offline(self) -> bool:
        """Tell whether the run trains with no actors, so that its budget counts updates."""
        return False

    @property
    def unit(self) -> str:
        """Return the word for what `steps` counts."""
        return "updates" if self.offline else "steps"

    @property
    def parent(self) -> str | None:
        """Return the run whose learner this one starts from, if it fine-tunes."""
        return None

    @property
    def players(self) -> int:
        """Return the number of players in the policy, each of which plays every evaluation
        episode."""
        return 1

    @property
    def dataset_place(self) -> str | None:
        """Return the folder or URI of the dataset that the run learns from, if it has one."""
        return None

    @property
    def selection(self) -> Selection:
        """Return the choice of that dataset's episodes."""
        return Selection()

    @property
    def lacks_dataset(self) -> bool:
        """Tell whether the run must make a dataset before it can learn."""
        return self.offline and not self.dataset_place

    def fitted_to(self, episodes: "Sequence[Entry]") -> dict[str, Any]:
        """Return values for the automatic settings that follow from the training episodes."""
        return {}

    def remarks_on(self, returns: Sequence[float]) -> list[str]:
        """Return what a user should know about training episodes with these returns."""
        return []

    def remarks_on_labels(self, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """Return what a user should know about the learner's labels of the episodes."""
        return []

    def check_resume(self, saved: Mapping[str, Any]) -> None:
        """Refuse these settings, if a run that had `saved` cannot go on with them."""

    def describe_evaluation(self, count: int) -> str:
        """Return the words for an evaluation of this many episodes."""
        each = f" for each of {self.players} players" if self.players > 1 else ""
        return f"{count:,} episodes of {self.env}{each}"

    def play_summary(self) -> str:
        """Return the settings of play that are set, as words."""
        values = {name: getattr(self, name) for name in self.marked(Mark.PLAY)}
        return ", ".join(f"{name} {value}" for name, value in values.items() if value is not None)

    def position(self, done: "Counters") -> int:
        """Return how far the run is, in the unit of `steps`."""
        return done.updates if self.offline else done.env_steps

    def progress(self, done: "Counters") -> float:
        """Return the fraction used of whichever budget is nearer its end."""
        of_steps = self.position(done) / (self.steps or math.inf)
        of_minutes = done.seconds / 60 / (self.minutes or math.inf)
        return min(1.0, max(of_steps, of_minutes))

    def schedule_progress(self, done: "Counters") -> float:
        """Return how far the learning rate and the other schedules are. After a change of budget
        they go on from where they were, and spread what is left of them over what is left of it."""
        since = max(0.0, self.progress(done) - done.budget_start)
        share = since / max(1 - done.budget_start, 1e-12)
        return done.schedule_start + share * (1 - done.schedule_start)

    def count_weights(self, spec: "EnvSpec") -> int:
        """Return roughly how many weights the network has, without loading torch."""
        images = [view for view in spec.obs.views if view.is_image]
        numbers = sum(view.shape[0] for view in spec.obs.views if not view.is_image)
        layout = TOWERS.get(self.tower, TOWERS["nature"])
        features = sum(layout.fit(view.shape[1:])[1] for view in images)
        features += VECTOR_FEATURES if numbers else 0
        encoder = numbers * spec.obs.stack * VECTOR_FEATURES + features * self.hidden_units
        return encoder + self.count_head_weights(self.hidden_units or features, spec.num_actions)

    def count_head_weights(self, features: int, actions: int) -> int:
        """Return roughly how many weights follow the encoder."""
        return features * actions

    def cpu_speed(self, obs: "ObsSpec") -> float:
        """Return roughly one thread's samples a second, at three passes forward and one back."""
        return _SAMPLES_PER_SECOND.get(self.tower, 1_000) if obs.has_images else 4_000

    @model_validator(mode="after")
    def _check_sizes_and_budget(self) -> Self:
        for name in self.marked(Mark.SPLIT):
            size = getattr(self, name) or 0
            if size % self.learners:
                raise ValueError(f"{name} = {size} cannot be shared by {self.learners} learners")
        if self.init_from and self.parent:
            raise ValueError("init_from and finetune exclude each other")
        if all(getattr(self, name) is None for name in ("steps", *self.marked(Mark.BUDGET))):
            raise ValueError("a run needs steps or minutes")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the plug-ins' source with the config, whose class may be among them."""
        return _receive, (plugins.find_snapshot(self.code), dict(self))


def _receive(snapshot: plugins.Snapshot | None, values: dict[str, Any]) -> Config:
    from playfield.learners.core.registry import find_algorithm

    config: Config = find_algorithm(values["algo"], values["code"]).Config.model_construct(**values)
    return config
