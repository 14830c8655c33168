"""Settings that every algorithm has."""

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from playfield.actors.config import Count, EnvConfig
from playfield.learners.nets.towers import TOWERS, VECTOR_FEATURES
from playfield.replay.common.stores import is_uri

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.learners.core.checkpoint import Counters
    from playfield.replay.spec import ObsSpec


def _anchor(folder: str | None) -> str | None:
    if folder == "":
        raise ValueError("should name a folder")
    return folder if not folder or is_uri(folder) else os.path.abspath(os.path.expanduser(folder))


_ANCHORED = AfterValidator(_anchor)  # workers may run in another folder
Place = Annotated[str | None, _ANCHORED]

# Where and on what a run trains, all of which may change when it resumes.
PLACEMENT: tuple[str, ...] = ("inline", "address", "nodes", "wait_minutes", "actors", "learners")
PLACEMENT += ("learner_threads", "device", "precision")


class RunConfig(EnvConfig):
    """Run"""

    play_settings: ClassVar[tuple[str, ...]] = ()  # those that `eval` and `record` may change
    resume_settings: ClassVar[tuple[str, ...]] = ("steps", "minutes", *PLACEMENT, "record")
    resume_settings += ("shards", "capacity")  # of which an algorithm may have only the first
    shared_out: ClassVar[tuple[str, ...]] = ()  # the sizes of which each learner takes a part
    budgets: ClassVar[tuple[str, ...]] = ("minutes",)  # that replace a preset's when given
    fitted: ClassVar[tuple[str, ...]] = ()  # play settings whose `auto` the dataset settled

    algo: str
    """The algorithm to train."""
    preset: str
    """Named settings that the config file and the flags then override."""
    seed: Count = Field(0, ge=0, lt=2**63)
    """Every other seed is derived from this one. Several, or several envs, make a grid of runs."""
    steps: Count | None = Field(None, ge=1, le=10**12)
    """Stop after this many environment steps, or updates if the run only reads a dataset."""
    minutes: float | None = Field(None, gt=0)
    """Stop after this much training time. Given alone, it replaces the preset's steps."""

    record: Place = None
    """Write the training games to a new dataset in this folder or URI."""

    inline: bool = False
    """Run in this process, without Ray."""
    address: str | None = None
    """Join the Ray cluster at HOST:PORT or `auto`, or start a `local` one; by default a cluster is
    joined if this machine is one of its nodes."""
    nodes: Count | None = Field(None, ge=1, le=10_000)
    """Wait until the cluster has this many; auto is as many as `ray up` was told to start."""
    wait_minutes: float = Field(15, ge=0)
    """How long to wait for them."""
    actors: Count | None = Field(None, ge=1, le=4096)
    """Number of actors; auto starts as many as the learner can use."""
    envs_per_actor: Count = Field(16, ge=1, le=1024)
    """Envs that one actor steps as a batch."""
    shards: Count | None = Field(None, ge=1, le=256)
    """Number of replay shards; auto is one for every eight actors."""
    learners: Count = Field(1, ge=1, le=256)
    """Learners, each on a GPU of its own if there are any, that share every batch."""
    learner_threads: Count | None = Field(None, ge=1, le=256)
    """CPU threads of the learner; auto takes the cores that the actors leave, up to 8."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the learner runs; auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Arithmetic of the network; auto is the fastest that the hardware has."""
    segment_steps: Count = Field(32, ge=1, le=4096)
    """Steps of each env in one message from an actor."""
    publish_every_updates: Count = Field(32, ge=1, le=4096)
    """The most updates between new weights for the actors, and batches in one message."""

    save_every_minutes: float = Field(15, gt=0)
    """Training time between checkpoints. Each is evaluated, unless the last still is."""
    keep_checkpoints: Count = Field(2, ge=1)
    """Latest checkpoints kept, besides the best."""
    eval_episodes: Count = Field(10, ge=0, le=100_000)
    """Games in each evaluation; 0 turns evaluation and the video off."""
    video: bool = True
    """Film the first game of the final evaluation."""
    recent_games: Count = Field(20, ge=1, le=1000)
    """Training games that the reported score is the mean of."""
    log_every_seconds: float = Field(10, gt=0)
    """Time between lines of metrics."""
    stall_seconds: float = Field(300, gt=0)
    """A worker that is silent for this long counts as lost."""

    automatic: str | None = None
    """The values that the env chose for settings left to it, as NAME=VALUE. It is not a flag."""

    @property
    def offline(self) -> bool:
        """Whether the run trains with no actors."""
        return False

    @property
    def parent(self) -> str | None:
        """The run whose learner this one starts from."""
        return None

    @property
    def players(self) -> int:
        """Who each play all the games of an evaluation."""
        return 1

    @property
    def unit(self) -> str:
        """What `steps` counts."""
        return "updates" if self.offline else "steps"

    def games(self, count: int) -> str:
        each = f" for each of {self.players} players" if self.players > 1 else ""
        return f"{count:,} games of {self.env}{each}"

    def play_summary(self) -> str:
        values = {name: getattr(self, name) for name in self.play_settings}
        return ", ".join(f"{name} {value}" for name, value in values.items() if value is not None)

    def position(self, done: "Counters") -> int:
        return done.updates if self.offline else done.env_steps

    def progress(self, done: "Counters") -> float:
        """The fraction used of whichever budget is nearer its end."""
        steps, minutes = self.steps or math.inf, self.minutes or math.inf
        return min(1.0, max(self.position(done) / steps, done.seconds / 60 / minutes))

    def schedule_progress(self, done: "Counters") -> float:
        """How far the learning rate and the other schedules are. After a change of budget they go
        on from where they were, and spread what is left of them over what is left of it."""
        since = max(0.0, self.progress(done) - done.budget_start)
        share = since / max(1 - done.budget_start, 1e-12)
        return done.schedule_start + share * (1 - done.schedule_start)

    def check_resume(self, saved: Mapping[str, Any]) -> None:
        """Refuse these settings, if a run that had `saved` cannot go on with them."""

    @classmethod
    def keeps_case(cls, name: str) -> bool:
        """Whether the setting is a name of the user's, and not a word of ours."""
        return name in ("env", "address") or _ANCHORED in cls.model_fields[name].metadata

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.inline and self.address:
            raise ValueError("inline and address exclude each other")
        if self.inline and self.learners > 1:
            raise ValueError("inline runs one learner; several need Ray")
        if (self.inline or self.address == "local") and (self.nodes or 1) > 1:
            raise ValueError("several nodes need a cluster, not inline or a local Ray")
        for name in self.shared_out:
            if (size := getattr(self, name) or 0) % self.learners:
                raise ValueError(f"{name} = {size} cannot be shared by {self.learners} learners")
        if all(getattr(self, name) is None for name in ("steps", *self.budgets)):
            raise ValueError("a run needs steps or minutes")
        return self


class NetworkConfig(RunConfig):
    """Network"""

    tower: Literal["tiny", "small", "nature", "hexagon", "residual"] = "small"
    """The convolutions over each image."""
    center_inputs: bool = True
    """Subtract the mean of the first frames, so that what moves stands out."""
    scale_inputs: bool = True
    """Amplify images and numbers that barely vary in the first frames."""
    hidden_units: Count = Field(256, ge=0, le=8192)
    """A layer that joins the towers; 0 for none."""
    layer_norm: bool = True
    """Normalise that layer."""
    learning_rate: float = Field(1e-3, gt=0)
    """Adam's rate."""
    final_rate_fraction: float = Field(0.05, ge=0, le=1)
    """Over the second half of the budget the rate falls linearly to this share of itself."""
    adam_epsilon: float = Field(1e-5, gt=0)
    """Adam's epsilon."""
    max_grad_norm: float | None = Field(None, gt=0)
    """Clip the gradient to this norm; auto does not clip."""

    def lr_at(self, progress: float) -> float:
        decay = max(0.0, 2 * progress - 1) * (1 - self.final_rate_fraction)
        return self.learning_rate * (1 - decay)

    def count_weights(self, spec: "EnvSpec") -> int:
        """Return roughly how many the network has. Only dense layers can be large."""
        images = [view for view in spec.obs.views if view.is_image]
        numbers = sum(view.shape[0] for view in spec.obs.views if not view.is_image)
        features = sum(TOWERS[self.tower].fit(view.shape[1:])[1] for view in images)
        features += VECTOR_FEATURES if numbers else 0
        encoder = numbers * spec.obs.stack * VECTOR_FEATURES + features * self.hidden_units
        return encoder + self.count_head_weights(self.hidden_units or features, spec.num_actions)

    def count_head_weights(self, features: int, actions: int) -> int:
        """Return roughly how many weights follow the encoder."""
        return features * actions

    def cpu_speed(self, obs: "ObsSpec") -> float:
        """Roughly, the samples a second of one thread, at three passes forward and one back."""
        if not obs.has_images:
            return 4_000
        return {"tiny": 4_000, "small": 3_000, "residual": 8}.get(self.tower, 1_000)
