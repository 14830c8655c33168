"""Settings that every algorithm has."""

from typing import Literal, Self

from pydantic import Field, model_validator

from actors.config import Count, EnvConfig


class RunConfig(EnvConfig):
    """Run"""

    algo: str
    """The algorithm to train."""
    preset: str
    """Named settings that the config file and the flags then override."""
    seed: Count = Field(0, ge=0, lt=2**63)
    """Every other seed is derived from this one."""
    steps: Count | None = Field(None, ge=1, le=10**12)
    """Stop after this many environment steps."""
    minutes: float | None = Field(None, gt=0)
    """Stop after this much training time. Given alone, it replaces the preset's steps."""

    inline: bool = False
    """Run in this process, without Ray."""
    address: str | None = None
    """Join this Ray cluster (`auto`, or HOST:PORT) and do not start one."""
    actors: Count | None = Field(None, ge=1, le=4096)
    """Number of actors; auto starts as many as the learner can use."""
    envs_per_actor: Count = Field(16, ge=1, le=1024)
    """Envs that one actor steps as a batch."""
    shards: Count | None = Field(None, ge=1, le=256)
    """Number of replay shards; auto is one for every eight actors."""
    learners: Count = Field(1, ge=1, le=1)
    """Number of learners. Only one is supported."""
    learner_threads: Count | None = Field(None, ge=1, le=256)
    """CPU threads of the learner; auto takes the cores that the actors leave, up to 8."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the learner runs; auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Arithmetic of the network; auto is the fastest that the hardware has."""
    segment_steps: Count = Field(32, ge=1, le=4096)
    """Steps of each env in one message to the replay."""
    publish_every_updates: Count = Field(32, ge=1, le=4096)
    """Updates between new weights for the actors; also the batches in one replay message."""

    save_every_minutes: float = Field(15, gt=0)
    """Training time between checkpoints. Each is evaluated, unless the last still is."""
    keep_checkpoints: Count = Field(2, ge=1)
    """Latest checkpoints kept, besides the best."""
    eval_episodes: Count = Field(10, ge=0, le=100_000)
    """Games in each evaluation; 0 turns evaluation and the video off."""
    video: bool = True
    """Film the first game of the final evaluation."""
    log_every_seconds: float = Field(10, gt=0)
    """Time between lines of metrics."""
    stall_seconds: float = Field(300, gt=0)
    """A worker that is silent for this long counts as lost."""

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.inline and self.address:
            raise ValueError("inline and address exclude each other")
        if self.steps is None and self.minutes is None:
            raise ValueError("a run needs steps or minutes")
        return self
