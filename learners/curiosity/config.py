"""These are the settings and presets of `curiosity`. A2C's are the controller's."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from playfield.actors.settings import Count, Mark
from playfield.learners.a2c.config import A2CConfig
from playfield.learners.core.config.dataset import DatasetConfig
from playfield.replay.common.errors import InputError

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec

VIEW = "variables"
MAX_BATCH_STEPS = 16_384
MAX_VARIABLES = 256


class CuriosityConfig(DatasetConfig, A2CConfig):
    """These are Curiosity's own settings. A2C's are those of its controller."""

    learning_rate: float = Field(1e-3, gt=0)
    """The controller's learning rate."""
    max_grad_norm: float | None = Field(None, gt=0)
    """Clip the controller's gradient to this norm; none does not clip."""

    collect_episodes: Count = Field(64, ge=1, le=10**7)
    """Each round first stores this many of the controller's episodes."""
    model_updates: Count = Field(200, ge=1, le=10**9)
    """It then fits the state model to all stored episodes, for this many updates."""
    controller_steps: Count = Field(30_000, ge=1, le=10**12)
    """It then fits the controller, for this many environment steps."""

    hidden_units: Count = Field(128, ge=1, le=8192)
    """Features that join the screen and the game variables."""
    lstm_units: Count = Field(128, ge=1, le=4096)
    """Units of each of the state model's two LSTM layers."""
    memory: bool = True
    """Carry their state from step to step. Without it, each step starts from zero."""
    streams: Annotated[Count, Mark.SPLIT] = Field(16, ge=1, le=MAX_BATCH_STEPS)
    """Episodes that the state model reads side by side."""
    window_steps: Count = Field(20, ge=1, le=1024)
    """Steps of each in one update. The state goes on across windows, and the gradient does not."""
    model_learning_rate: float = Field(1e-3, gt=0)
    """The state model's learning rate; `learning_rate` is the controller's."""
    model_weight_decay: float = Field(0, ge=0)
    """The state model's L2 penalty. Under Adam it erases the inputs that are not yet of use."""
    amsgrad: bool = False
    """Use the AMSGrad variant of Adam for both."""

    curiosity_weight: float = Field(0.1, ge=0)
    """The controller is paid this times the state model's mean negative log-likelihood."""
    game_reward_weight: float = 0
    """It is also paid this times the env's reward. Scores are the env's either way."""

    @model_validator(mode="after")
    def _check_curiosity(self) -> Self:
        if self.streams * self.window_steps > MAX_BATCH_STEPS:
            raise ValueError(f"streams x window_steps is above {MAX_BATCH_STEPS:,}")
        return self


def variable_names(spec: "EnvSpec") -> list[str]:
    """Return the names of the env's game variables, or refuse an env that has none."""
    view = next((view for view in spec.obs.views if view.name == VIEW and not view.is_image), None)
    if view is None or view.shape[0] > MAX_VARIABLES:
        raise InputError(
            f"{spec.protocol.get('env')} has no game variables for curiosity to predict (1 to "
            f"{MAX_VARIABLES}); use a ViZDoom scenario, such as doom/defend_the_center"
        )
    return [str(name).lower() for name in spec.protocol.get(VIEW, range(view.shape[0]))]


_DOOM: dict[str, Any] = {
    "env": "doom/defend_the_center",
    "doom_variables": "health,armor,selected_weapon_ammo,attack_ready,killcount,itemcount,dead",
    "frame_stack": 1,
    "max_episode_steps": 1_000,
    "rollout_steps": 20,
    "gamma": 0.95,
    "hold_out_every": 10,
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": _DOOM
    | {
        "steps": 400_000,
        "collect_episodes": 96,
        "model_updates": 300,
        "controller_steps": 70_000,
        "final_rate_fraction": 0.2,
        "envs_per_actor": 8,
        "rollouts_per_update": 2,
        "passes": 4,
        "normalize_advantages": True,
        "gamma": 0.99,  # staying alive then pays, in surprises to come
        "value_weight": 10,  # returns are small, and advantages are normalised
        "entropy_weight": 0.02,
        "clip_ratio": 0.1,
        "learning_rate": 4e-4,
        "model_learning_rate": 2e-3,
        "save_every_minutes": 5,
        "eval_episodes": 5,
    },
    "cluster": _DOOM
    | {
        "steps": 20_000_000,
        "tower": "nature",
        "hidden_units": 256,
        "lstm_units": 256,
        "streams": 64,
        "collect_episodes": 500,
        "model_updates": 2_000,
        "controller_steps": 1_000_000,
        "learning_rate": 7e-4,
        "model_learning_rate": 5e-4,
        "rollouts_per_update": 4,
        "max_lag_updates": 15,
        "passes": 4,
        "normalize_advantages": True,
        "save_every_minutes": 10,
    },
    "reference": _DOOM
    | {
        "steps": 5_000_000,
        "doom_resolution": "320x240",
        "frame_size": 240,
        "frame_width": 320,
        "grayscale": False,
        "tower": "residual",
        "center_inputs": False,
        "hidden_units": 256,
        "layer_norm": False,
        "lstm_units": 256,
        "streams": 20,
        "envs_per_actor": 20,
        "collect_episodes": 200,
        "model_updates": 1_000,
        "controller_steps": 200_000,
        "max_lag_updates": 0,
        "gae_lambda": 1,
        "normalize_returns": False,
        "amsgrad": True,
        "model_weight_decay": 1e-4,
        "learning_rate": 5e-4,
        "model_learning_rate": 5e-4,
        "final_rate_fraction": 1,
    },
}
