"""One action of DT-RWKV at the `reference` size: recurrent, and by recomputing the whole window.

The window is given its state tokens, so only its newest frame goes through the convolutions.
"""

import sys

import numpy as np
import torch

from playfield.actors.interfaces import ActorContext, TimeStep
from playfield.benchmarks.common import machine, verdict
from playfield.benchmarks.gpu import ATARI, FROM_DATASET
from playfield.benchmarks.wkv_peers import time_in_turns
from playfield.learners.core.config.build import build_config
from playfield.learners.core.device import autocast
from playfield.learners.dt_rwkv.config import DecisionConfig
from playfield.learners.dt_rwkv.policy import DecisionPolicy


def race(policy: DecisionPolicy, config: DecisionConfig, envs: int) -> bool:
    network, dtype = policy.network, policy.network.head.weight.dtype
    obs = np.random.default_rng(0).integers(256, size=(envs, 4, 84 * 84), dtype=np.uint8)
    now, memory = TimeStep(obs, np.zeros(envs), np.zeros(envs, bool)), policy.memory(envs)
    earlier = torch.randn(envs, config.window_steps - 1, config.width)
    numbers = torch.zeros(envs, config.window_steps, dtype=torch.int64)

    @torch.inference_mode()
    def whole_window() -> object:
        inputs = network.encoder.prepare(torch.from_numpy(obs), dtype)
        with autocast("cpu", dtype):
            seen = torch.cat([earlier, network.see(inputs)[:, None]], 1)
            return network(numbers.float(), seen, numbers, numbers)[:, -1]

    ms = time_in_turns({"step": lambda: policy.act(now, memory), "window": whole_window}, 1)
    times = f"{envs} env(s): {ms['step']:,.1f} ms against {ms['window']:,.1f}; speed-up"
    return verdict(times, ms["window"] / ms["step"], 10)


def main() -> int:
    config = build_config({"algo": "dt-rwkv", "preset": "reference"} | FROM_DATASET["dt-rwkv"])
    assert isinstance(config, DecisionConfig)
    print(machine(), "on one thread, as an actor has")
    policy = DecisionPolicy(config, ATARI, ActorContext(0, 1))
    met = [race(policy, config, envs) for envs in (1, config.envs_per_actor)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
