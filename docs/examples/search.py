"""Search A2C's settings with Ray Tune, which stops the bad trials early."""

import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler

import playfield


class Trial(tune.Trainable):
    """A trial trains one run in a thread. Each of its evaluations is one step of Tune's."""

    def setup(self, config):
        """Start the run, in a folder of its own."""
        self.evaluations = queue.Queue()
        self.is_wanted = True
        self.thread = ThreadPoolExecutor(1)
        settings = config | {"out": Path(config["out"], self.trial_id)}
        self.run = self.thread.submit(playfield.train, callback=self.on_metrics, **settings)
        self.run.add_done_callback(lambda _: self.evaluations.put(None))

    def on_metrics(self, metrics):
        """Pass evaluations on to Tune. Returning False stops the run."""
        if "eval_score" in metrics:
            self.evaluations.put(metrics)
        return self.is_wanted

    def step(self):
        """Wait for the next evaluation, or for the end of the run."""
        if metrics := self.evaluations.get():
            return metrics
        summary = self.run.result().summary  # raises the run's error, if it failed
        return {
            "eval_score": summary["score"],
            "eval_env_steps": summary["env_steps"],
            "done": True,
        }

    def cleanup(self):
        """Stop the run, and wait until it is saved."""
        self.is_wanted = False
        self.thread.shutdown()


def search(space, trials, steps):
    """Try this many samples of the space, and return Tune's results."""
    folder = Path("runs").absolute()  # Tune changes each trial's working directory
    fixed = {"algo": "a2c", "env": "CartPole-v1", "steps": steps, "out": str(folder / "search")}
    fixed |= {"inline": True, "learner_threads": 1, "eval_episodes": 20, "video": False}
    asha = ASHAScheduler("eval_env_steps", max_t=steps, grace_period=steps // 5, reduction_factor=2)
    no_copies = tune.CheckpointConfig(checkpoint_at_end=False)  # each run saves itself
    tuner = tune.Tuner(
        Trial,
        param_space=fixed | space,
        tune_config=tune.TuneConfig(
            metric="eval_score", mode="max", scheduler=asha, num_samples=trials
        ),
        run_config=tune.RunConfig(storage_path=str(folder / "tune"), checkpoint_config=no_copies),
    )
    with playfield.private_ray():
        return tuner.fit()


if __name__ == "__main__":
    space = {"learning_rate": tune.loguniform(1e-5, 1e-2), "gamma": tune.uniform(0.9, 0.999)}
    best = search(space, trials=8, steps=30_000).get_best_result()
    print({name: best.config[name] for name in space}, best.metrics["eval_score"])
    print(playfield.Run(Path(best.config["out"], best.metrics["trial_id"])))
