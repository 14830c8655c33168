"""Train the manual's three plug-ins on Pong, on Ray, and score each in `evaluate` and in a loop.

The three take about a quarter of an hour on two cores. Name some to run only those.
"""

import argparse
import sys
from statistics import fmean
from typing import Any

import playfield
from playfield.benchmarks.common import ROOT, machine, new_folder, verdict

EPISODES = 30
TARGET = 15
EXAMPLES: dict[str, dict[str, Any]] = {
    "pqn": {"algo": "pqn:PQN"},
    "tower": {"algo": "rainbow", "tower": "my_tower:BatchNormTower"},
    "loss": {"algo": "my_loss:ConservativeRainbow"},
}


def score_in_a_loop(agent: playfield.Agent, at_random: bool = False) -> float:
    """Return the mean score in a plain Gymnasium loop, of the agent or of a random player."""
    scores = []
    with agent.make_env() as env:
        env.action_space.seed(0)
        for seed in range(EPISODES):
            obs, info = env.reset(seed=seed)
            agent.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                action = env.action_space.sample() if at_random else agent.act(obs)
                obs, _, terminated, truncated, info = env.step(action)
            scores.append(info["score"])
    return fmean(scores)


def main() -> int:
    """Measure the chosen examples, and return 1 if any misses the target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(EXAMPLES)}")
    names = parser.parse_args().names or list(EXAMPLES)
    if not set(names) <= EXAMPLES.keys():
        parser.error("no example has such a name")
    sys.path.append(str(ROOT / "docs" / "examples"))
    folder = new_folder("plugins")
    print(machine(), flush=True)
    met = []
    for name in names:
        run = playfield.train(**EXAMPLES[name], out=folder / name, eval_episodes=0)
        result = playfield.evaluate(run, episodes=EPISODES)
        steps, seconds = run.summary["env_steps"], run.summary["seconds"]
        print(f"{name}: {steps:,} steps in {seconds:.0f} s; {result}")
        agent = playfield.load(run)
        print(f"{name}: mean {score_in_a_loop(agent):.1f} in a Gymnasium loop", flush=True)
        met.append(verdict(f"{name}, score", result.mean, TARGET))
    print(f"Random play: {score_in_a_loop(agent, at_random=True):.1f}")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
