"""Train Sample Factory's APPO with the settings of its Atari example, and print when it began."""

import json
import sys
import tempfile
import time
from typing import Any
from unittest.mock import patch

from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner
from sf_examples.atari import atari_utils, train_atari

from .sticky import make_game, parser


def make_env(name: str, cfg: Any, env_config: Any, render_mode: str | None = None) -> Any:
    """Return the game under the example's own wrappers."""
    with patch.object(atari_utils.gym, "make", return_value=make_game(cfg.game, cfg.log)):
        return atari_utils.make_atari_env("atari_pong", cfg, env_config, render_mode)


class Clock(AlgoObserver):  # type: ignore[misc]
    """The clock starts at the first update, so that starting the workers is not counted."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.began = 0.0

    def on_training_step(self, runner: Any, training_iteration_since_resume: int) -> None:
        """End the run if its time is up."""
        self.began = self.began or time.time()
        if time.time() > self.began + self._seconds:
            runner.cfg.train_for_env_steps = 0


def main() -> None:
    """Train until the time is up. Other flags go to Sample Factory."""
    args, arrangement = parser(__doc__).parse_known_args()
    register_env("sticky", make_env)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--env=sticky", "--device=cpu", f"--train_dir={folder}", f"--seed={args.seed}"]
        cfg = train_atari.parse_atari_args([*flags, *arrangement])
        cfg.game, cfg.log = args.game, args.log
        _, runner = make_runner(cfg)
        clock = Clock(args.seconds)
        runner.register_observer(clock)
        runner.init()
        runner.run()
    if not 0 < clock.began < time.time() - args.seconds:  # its failures raise no error
        sys.exit("Sample Factory stopped before its time was up")
    print(json.dumps({"began": clock.began}))


if __name__ == "__main__":
    main()
