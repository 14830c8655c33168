"""Time one action of DT-RWKV at the `reference` size: recurrent, and from the whole window.

The window is given its state tokens, so only its newest frame goes through the convolutions.
"""

import sys

import numpy as np
import torch

from playfield.actors.interfaces import ActorContext, TimeStep
from playfield.actors.runner import PolicyRunner
from playfield.benchmarks.common import machine, verdict
from playfield.benchmarks.gpu_parts.cases import ATARI, FROM_DATASET
from playfield.benchmarks.wkv_peers import time_in_turns
from playfield.learners.core.config.build import build_config
from playfield.learners.core.factories import make_runner
from playfield.learners.dt_rwkv.config import DecisionConfig
from playfield.learners.nets.precision import autocast


def race(runner: PolicyRunner, config: DecisionConfig, envs: int) -> bool:
    """Time both ways to act in this many envs, and tell whether the speed-up meets its target."""
    network, context = runner.policy.network, runner.policy.context
    obs = np.random.default_rng(0).integers(256, size=(envs, 4, 84 * 84), dtype=np.uint8)
    timestep = TimeStep[np.ndarray](
        obs, np.zeros(envs), np.zeros(envs, bool), np.zeros(envs, np.int64)
    )
    state = runner.initial_state(envs)
    earlier = torch.randn(envs, config.window_steps - 1, config.width)
    numbers = torch.zeros(envs, config.window_steps, dtype=torch.int64)

    @torch.inference_mode()
    def whole_window() -> object:
        with autocast(context.device, context.dtype):
            seen = torch.cat([earlier, network.see(torch.from_numpy(obs))[:, None]], 1)
            return network.window_logits(numbers.float(), seen, numbers, numbers)[:, -1]

    ms = time_in_turns({"step": lambda: runner.act(timestep, state), "window": whole_window}, 1)
    times = f"{envs} env(s): {ms['step']:,.1f} ms against {ms['window']:,.1f}; speed-up"
    return verdict(times, ms["window"] / ms["step"], 10)


def main() -> int:
    """Time one env and an actor's batch of them, and return 1 if a target is missed."""
    config = build_config({"algo": "dt-rwkv", "preset": "reference"} | FROM_DATASET["dt-rwkv"])
    assert isinstance(config, DecisionConfig)
    print(machine(), "on one thread, as an actor has")
    runner = make_runner(config, ATARI, ActorContext(0, 1))
    met = [race(runner, config, envs) for envs in (1, config.envs_per_actor)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
