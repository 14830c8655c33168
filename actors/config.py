"""Settings of the environment."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _read_count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return float(value) if isinstance(value, str) and "e" in value.lower() else value


Count = Annotated[int, BeforeValidator(_read_count)]  # an integer, also when written as 1e6


class Settings(BaseModel):
    """A field's docstring is the help of its flag."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class EnvConfig(Settings):
    """Environment"""

    env: str = "PongNoFrameskip-v4"
    """A Gymnasium id with discrete actions; `module:Id` imports the module first."""
    frame_size: Count = Field(84, ge=36, le=512)
    """Images are resized to this many pixels a side."""
    grayscale: bool = True
    """Turn RGB images grey."""
    frame_stack: Count | None = Field(None, ge=1, le=32)
    """Frames in one observation; auto is 4 for images and 1 for vectors."""
    clip_rewards: bool | None = None
    """Learn from rewards clipped to [-1, 1]; auto clips on Atari only. Scores stay raw."""
    max_episode_steps: Count = Field(27_000, ge=1, le=10**7)
    """Episodes are truncated here, if the env has not ended them."""
    frame_skip: Count = Field(4, ge=1, le=64)
    """Atari: emulator frames in one step."""
    max_noops: Count = Field(30, ge=0, le=1000)
    """Atari: a game starts with a random number of no-op frames, up to this."""
    fire_on_reset: bool = False
    """Atari: press FIRE at the start of a game."""
    life_loss_ends_return: bool = True
    """Atari: learn as if a lost life ended the episode. The game itself goes on."""
