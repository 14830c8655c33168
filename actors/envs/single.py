"""One env under a run's protocol, as a Gymnasium env."""

from typing import Any

import gymnasium as gym

from playfield.actors.config import EnvConfig


class AgentEnv(gym.Env[Any, Any]):
    """Shows what the agent saw in training, and pays the raw rewards."""

    def __init__(self, config: EnvConfig, render_mode: str | None = None) -> None:
        raise NotImplementedError
