"""Train Stable-Baselines3's PPO with the Atari settings of its Zoo, and print when it began."""

import json
import time
from functools import partial
from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from .sticky import make_game, parser

ENVS = 8
SCHEDULE_STEPS = 10_000_000


def make_env(game: str, log: str) -> Any:
    """Return the game under Stable-Baselines3's own wrappers."""
    return AtariWrapper(make_game(game, log))


def main() -> None:
    """Train until the time is up."""
    args = parser(__doc__).parse_args()
    envs = VecFrameStack(DummyVecEnv([partial(make_env, args.game, args.log)] * ENVS), 4)
    model = PPO(
        "CnnPolicy",
        envs,
        learning_rate=lambda left: 2.5e-4 * left,
        clip_range=lambda left: 0.1 * left,
        n_steps=128,
        n_epochs=4,
        batch_size=256,
        vf_coef=0.5,
        ent_coef=0.01,
        seed=args.seed,
        device="cpu",
    )
    began = time.time()
    model.learn(SCHEDULE_STEPS, callback=lambda *_: time.time() < began + args.seconds)
    print(json.dumps({"began": began}))


if __name__ == "__main__":
    main()
