"""The peers of `time_to_score` share this game, which logs its episodes in one way for all."""

import argparse
import json
import time
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the flags that each of these peers takes."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--game", required=True, help="the ROM's name, such as name_this_game")
    flags.add_argument("--log", required=True, help="the file that gets a line for each episode")
    flags.add_argument("--seconds", type=float, required=True)
    flags.add_argument("--seed", type=int, default=0)
    return flags


def make_game(game: str, log: str) -> gym.Env[Any, Any]:
    """Return the bare game with sticky actions, frame by frame, for a peer's own wrappers."""
    name = f"Sticky_{game}NoFrameskip-v4"
    rules = {"frameskip": 1, "repeat_action_probability": 0.25}
    if name not in gym.registry:
        gym.register(name, "ale_py.env:AtariEnv", kwargs={"game": game, **rules})
    env = gym.make(name, max_num_frames_per_episode=108_000, disable_env_checker=True)
    return EpisodeLog(env, Path(log))


class EpisodeLog(gym.Wrapper[Any, Any, Any, Any]):
    """Below a peer's wrappers, this sees raw scores and whole episodes with all of their lives."""

    def __init__(self, env: gym.Env[Any, Any], log: Path) -> None:
        super().__init__(env)
        self._log = log
        self._score = 0.0
        self._is_logged = False  # some wrappers step on after the end

    def reset(self, **options: Any) -> Any:
        """Start an episode."""
        self._score = 0.0
        self._is_logged = False
        return super().reset(**options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Play one frame, and log the episode if it ends."""
        obs, reward, terminated, truncated, info = super().step(action)
        self._score += float(reward)
        if (terminated or truncated) and not self._is_logged:
            self._is_logged = True
            row = {"time": time.time(), "score": self._score}
            with self._log.open("a") as file:  # one short write, which other processes cannot split
                file.write(f"{json.dumps(row)}\n")
        return obs, reward, terminated, truncated, info
