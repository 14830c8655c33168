"""Every algorithm has these sections of settings, beside the env's."""

import math
import os
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from playfield.actors.settings import Count, Mark, PluginSettings, Settings
from playfield.learners.nets.towers import TOWERS
from playfield.replay.common.plugins import is_reference
from playfield.replay.common.stores import is_uri

MAX_EVALUATIONS = 10_000  # by steps, in one run


def _absolute(folder: str | None) -> str | None:
    """Workers, and later commands, may run in another folder."""
    if folder == "":
        raise ValueError("should name a folder")
    if folder is None or is_uri(folder):
        return folder
    return os.path.abspath(os.path.expanduser(folder))


Place = Annotated[str | None, AfterValidator(_absolute), Mark.PATH]  # a folder or a URI


class RunConfig(Settings):
    """These settings say how long a run trains, where, and what it saves."""

    algo: Annotated[str, Mark.PLUGIN, Mark.WORD]
    """The algorithm to train: a built-in one, or your own as module:Class."""
    preset: Annotated[str, Mark.WORD]
    """Named settings that the config file and the flags then override."""
    seed: Count = Field(0, ge=0, lt=2**63)
    """Every other seed is derived from this one."""
    steps: Annotated[Count | None, Mark.RESUMABLE] = Field(None, ge=1, le=10**12)
    """Stop after this many environment steps, or updates if the run only reads a dataset."""
    minutes: Annotated[float | None, Mark.RESUMABLE, Mark.BUDGET] = Field(None, gt=0)
    """Stop after this much training time. Given alone, it replaces the preset's steps."""

    name: Annotated[str | None, Mark.RESUMABLE, Mark.ADDED] = Field(
        None, min_length=1, max_length=200
    )
    """A label for the run, which reports and W&B show."""
    init_from: Annotated[Place, Mark.RESUMABLE, Mark.ADDED] = None
    """Start from those weights of this run, or of this one of its checkpoints, that fit."""

    record: Annotated[Place, Mark.RESUMABLE] = None
    """Write the training episodes to a new dataset in this folder or URI."""

    inline: Annotated[bool, Mark.PLACEMENT] = False
    """Run in this process, without Ray."""
    address: Annotated[str | None, Mark.PLACEMENT] = None
    """Join the Ray cluster at HOST:PORT or `auto`, or start a `local` one; by default a cluster is
    joined if this machine is one of its nodes."""
    nodes: Annotated[Count | None, Mark.PLACEMENT] = Field(None, ge=1, le=10_000)
    """Wait until the cluster has this many; auto is as many as `ray up` was told to start."""
    wait_minutes: Annotated[float, Mark.PLACEMENT] = Field(15, ge=0)
    """How long to wait for them."""
    actors: Annotated[Count | None, Mark.PLACEMENT] = Field(None, ge=1, le=4096)
    """Number of actors; auto follows the measured speeds of the actors and the learner."""
    envs_per_actor: Count = Field(16, ge=1, le=1024)
    """Envs that one actor steps as a batch."""
    shards: Annotated[Count | None, Mark.RESUMABLE] = Field(None, ge=1, le=256)
    """Number of replay shards; auto is one for every eight actors that are expected."""
    learners: Annotated[Count, Mark.PLACEMENT] = Field(1, ge=1, le=256)
    """Learners, each on a GPU of its own if there are any, that share every batch."""
    learner_threads: Annotated[Count | None, Mark.PLACEMENT] = Field(None, ge=1, le=256)
    """CPU threads of the learner; auto takes the cores that the actors leave, up to 8."""
    device: Annotated[Literal["auto", "cpu", "cuda"], Mark.PLACEMENT] = "auto"
    """Where the learner runs; auto takes a GPU if there is one."""
    actor_device: Annotated[Literal["auto", "cpu", "cuda"], Mark.PLACEMENT] = "auto"
    """Where actors infer; auto shares the learner's GPU if a CPU would hold the run back."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Mark.PLACEMENT] = "auto"
    """Arithmetic of the network; auto is the fastest that the hardware has."""
    capture: Annotated[Literal["auto", "always", "never"], Mark.PLACEMENT] = "auto"
    """Replay each update and each choice of actions as one graph; auto does so on a GPU, and on a
    CPU once it has been compiled for a long run; always waits for the compiler."""
    segment_steps: Count = Field(32, ge=1, le=4096)
    """Steps of each env in one message from an actor."""
    publish_every_updates: Count = Field(32, ge=1, le=4096)
    """The most updates in one call to the learner, which ends with new weights for the actors."""
    publish_every_seconds: Annotated[float | None, Mark.PLACEMENT] = Field(None, ge=0, le=3600)
    """A call brings no new weights until the last are this old; auto is 0.1 on a GPU, or else 0."""

    save_every_minutes: float = Field(15, gt=0)
    """Training time between checkpoints. Each is evaluated, unless the last still is."""
    keep_checkpoints: Count = Field(2, ge=1)
    """Latest checkpoints kept, besides the best."""
    eval_episodes: Count = Field(10, ge=0, le=100_000)
    """Episodes in the evaluation of a checkpoint; 0 turns all evaluation and the video off."""
    eval_every_steps: Annotated[Count | None, Mark.RESUMABLE, Mark.ADDED] = Field(
        None, ge=0, le=10**12
    )
    """Evaluate the weights at step 0 and at each multiple of this; auto is a tenth of the budget,
    and 0 evaluates only checkpoints."""
    interim_episodes: Annotated[Count | None, Mark.RESUMABLE, Mark.ADDED] = Field(
        None, ge=1, le=100_000
    )
    """Episodes in each of those evaluations; auto is a fifth of eval_episodes, rounded up."""
    video: bool = True
    """Film the first episode of the final evaluation."""
    recent_games: Count = Field(20, ge=1, le=1000)
    """Training episodes that the reported score is the mean of."""
    log_every_seconds: float = Field(10, gt=0)
    """The most time between lines of metrics. A line also comes at each fiftieth of `steps`."""
    wandb: Annotated[str | None, Mark.RESUMABLE] = None
    """Also log to this Weights & Biases project, given as PROJECT or ENTITY/PROJECT."""
    stall_seconds: float = Field(300, gt=0)
    """A worker that is silent for this long counts as lost."""

    automatic: Annotated[str | None, Mark.INTERNAL] = None
    """The values that the env chose for settings left to it, as NAME=VALUE."""

    @field_validator("wandb")
    @classmethod
    def _check_project(cls, project: str | None) -> str | None:
        if project is not None and not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", project):
            raise ValueError("should be PROJECT or ENTITY/PROJECT, with none of \\ # ? % :")
        return project

    @model_validator(mode="after")
    def _check_evaluations(self) -> Self:
        if self.steps and self.steps > MAX_EVALUATIONS * (self.eval_every_steps or math.inf):
            raise ValueError(
                f"eval_every_steps = {self.eval_every_steps:,} would make more than "
                f"{MAX_EVALUATIONS:,} evaluations of {self.steps:,} steps"
            )
        return self

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if self.inline and self.address:
            raise ValueError("inline and address exclude each other")
        if self.inline and self.publish_every_seconds:
            raise ValueError("inline repeats itself, so it cannot follow publish_every_seconds")
        if self.actor_device == "cuda" and self.device == "cpu":
            raise ValueError("actor_device = cuda needs the learner on that GPU too")
        if self.inline and self.learners > 1:
            raise ValueError("inline runs one learner; several need Ray")
        if (self.inline or self.address == "local") and (self.nodes or 1) > 1:
            raise ValueError("several nodes need a cluster, not inline or a local Ray")
        return self


class NetworkConfig(PluginSettings):
    """These settings shape the encoder, which turns observations into features."""

    tower: Annotated[str, Mark.PLUGIN, Mark.WORD, Mark.INHERITED] = Field(
        default="small", examples=[*TOWERS, "module:Class"]
    )
    """The convolutions over each image: a built-in tower, or your own nn.Module."""
    center_inputs: Annotated[bool, Mark.INHERITED] = True
    """Subtract the mean of the first frames, so that what moves stands out."""
    scale_inputs: Annotated[bool, Mark.INHERITED] = True
    """Amplify images and numbers that barely vary in the first frames."""
    hidden_units: Annotated[Count, Mark.INHERITED] = Field(256, ge=0, le=8192)
    """Units of the layer that joins the towers; 0 for none."""
    layer_norm: Annotated[bool, Mark.INHERITED] = True
    """Apply LayerNorm to that layer."""

    @field_validator("tower")
    @classmethod
    def _check_tower(cls, tower: str) -> str:
        if tower not in TOWERS and not is_reference(tower):
            raise ValueError(f"should be {', '.join(map(repr, TOWERS))} or module:Class")
        return tower


class OptimizerConfig(Settings):
    """These settings control the gradient steps."""

    learning_rate: float = Field(1e-3, gt=0)
    """Adam's learning rate."""
    final_rate_fraction: float = Field(0.05, ge=0, le=1)
    """By the end of the budget, the learning rate has fallen linearly to this share."""
    rate_decay_start: Annotated[float, Mark.ADDED] = Field(0.5, ge=0, lt=1)
    """The fraction of the budget at which it starts to fall."""
    adam_epsilon: float = Field(1e-5, gt=0)
    """Adam's epsilon."""
    max_grad_norm: float | None = Field(None, gt=0)
    """Clip the gradient to this norm; none does not clip."""

    def lr_at(self, progress: float) -> float:
        """Return the learning rate when this fraction of the budget has been used."""
        start = self.rate_decay_start
        fallen = max(0.0, progress - start) / (1 - start)
        return self.learning_rate * (1 - fallen * (1 - self.final_rate_fraction))
