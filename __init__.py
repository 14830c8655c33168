"""Playfield trains game-playing agents from pixels, on Ray.

    run = playfield.train(algo="rainbow", env="CartPole-v1", steps=50_000)
    agent = playfield.load(run)

Each name is imported when it is first used, so `import playfield` loads neither torch nor Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from playfield.actors.agent import Agent as Agent
    from playfield.actors.envs.interfaces import EnvSpec as EnvSpec
    from playfield.actors.evaluation import Evaluation as Evaluation
    from playfield.actors.interfaces import PolicyOutput as PolicyOutput
    from playfield.actors.interfaces import TimeStep as TimeStep
    from playfield.actors.policy import Exploration as Exploration
    from playfield.actors.policy import Policy as Policy
    from playfield.actors.policy import PolicyContext as PolicyContext
    from playfield.actors.settings import Mark as Mark
    from playfield.cluster.api import evaluate as evaluate
    from playfield.cluster.api import export_onnx as export_onnx
    from playfield.cluster.api import grid as grid
    from playfield.cluster.api import load as load
    from playfield.cluster.api import record as record
    from playfield.cluster.api import report as report
    from playfield.cluster.api import resume as resume
    from playfield.cluster.api import train as train
    from playfield.cluster.backends.private_ray import private_ray as private_ray
    from playfield.cluster.metrics.loggers import Logger as Logger
    from playfield.cluster.report import Report as Report
    from playfield.cluster.run.result import Run as Run
    from playfield.kernels.capture import recomputed as recomputed
    from playfield.learners.a2c import A2C as A2C
    from playfield.learners.a2c import PPO as PPO
    from playfield.learners.core.algorithm import Algorithm as Algorithm
    from playfield.learners.core.config.composed import Config as Config
    from playfield.learners.core.config.dataset import OfflineConfig as OfflineConfig
    from playfield.learners.core.device import LearnerContext as LearnerContext
    from playfield.learners.core.learner import Learner as Learner
    from playfield.learners.core.limiters import OfflineLimiter as OfflineLimiter
    from playfield.learners.core.limiters import PolicyLagLimiter as PolicyLagLimiter
    from playfield.learners.core.limiters import ReplayRatioLimiter as ReplayRatioLimiter
    from playfield.learners.core.optimizer import Optimizer as Optimizer
    from playfield.learners.core.phase import Cost as Cost
    from playfield.learners.core.phase import Phase as Phase
    from playfield.learners.curiosity import Curiosity as Curiosity
    from playfield.learners.dt_rwkv import DecisionRwkv as DecisionRwkv
    from playfield.learners.nets.encoder import Encoder as Encoder
    from playfield.learners.nets.pixels import unpack as unpack
    from playfield.learners.rainbow import DQN as DQN
    from playfield.learners.rainbow import Rainbow as Rainbow
    from playfield.learners.rainbow.loss import Transitions as Transitions
    from playfield.learners.styles import Styles as Styles
    from playfield.replay.common.errors import InputError as InputError
    from playfield.replay.common.errors import PlayfieldError as PlayfieldError
    from playfield.replay.common.errors import PluginError as PluginError
    from playfield.replay.datasets.reader import Dataset as Dataset
    from playfield.replay.datasets.tables.window_table import WindowTable as WindowTable
    from playfield.replay.prioritized.table import PrioritizedTable as PrioritizedTable
    from playfield.replay.queue import QueueTable as QueueTable

_MODULES = {
    "train": "cluster.api",
    "grid": "cluster.api",
    "resume": "cluster.api",
    "evaluate": "cluster.api",
    "record": "cluster.api",
    "load": "cluster.api",
    "report": "cluster.api",
    "Report": "cluster.report",
    "export_onnx": "cluster.api",
    "private_ray": "cluster.backends.private_ray",
    "Run": "cluster.run.result",
    "Logger": "cluster.metrics.loggers",
    "Agent": "actors.agent",
    "Evaluation": "actors.evaluation",
    "Dataset": "replay.datasets.reader",
    "PlayfieldError": "replay.common.errors",
    "InputError": "replay.common.errors",
    "PluginError": "replay.common.errors",
    "Algorithm": "learners.core.algorithm",
    "Rainbow": "learners.rainbow",
    "DQN": "learners.rainbow",
    "A2C": "learners.a2c",
    "PPO": "learners.a2c",
    "DecisionRwkv": "learners.dt_rwkv",
    "Styles": "learners.styles",
    "Curiosity": "learners.curiosity",
    "Config": "learners.core.config.composed",
    "OfflineConfig": "learners.core.config.dataset",
    "Mark": "actors.settings",
    "Phase": "learners.core.phase",
    "Cost": "learners.core.phase",
    "PolicyLagLimiter": "learners.core.limiters",
    "ReplayRatioLimiter": "learners.core.limiters",
    "OfflineLimiter": "learners.core.limiters",
    "QueueTable": "replay.queue",
    "PrioritizedTable": "replay.prioritized.table",
    "WindowTable": "replay.datasets.tables.window_table",
    "Encoder": "learners.nets.encoder",
    "unpack": "learners.nets.pixels",
    "recomputed": "kernels.capture",
    "Policy": "actors.policy",
    "Exploration": "actors.policy",
    "TimeStep": "actors.interfaces",
    "PolicyOutput": "actors.interfaces",
    "Learner": "learners.core.learner",
    "Optimizer": "learners.core.optimizer",
    "EnvSpec": "actors.envs.interfaces",
    "LearnerContext": "learners.core.device",
    "PolicyContext": "actors.policy",
    "Transitions": "learners.rainbow.loss",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'playfield' has no attribute {name!r}")
    return getattr(importlib.import_module(f"playfield.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
