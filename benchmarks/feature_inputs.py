"""The inputs of `benchmarks.features` are made here, from envs that nothing was tuned to."""

import shutil
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
import yaml
from ale_py import ALEInterface, roms

import playfield
from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.benchmarks.common import launch
from playfield.benchmarks.dataset_memory import write_buffer
from playfield.replay.datasets.dataset import DatasetFolder

GAME = "ALE/Qbert-v5"
SCENARIO = "doom/take_cover"
EPISODE_STEPS = 200  # less than any episode lasts, so the work does not depend on the play
# The sizes of the small inputs:
DATASET_STEPS = 1_600
LOG_ROWS = 1_000
DOOM_STEPS = 200
REPLAY_STEPS = 2_000
RUNS = 5
VIDEO_STEPS = 60


class Inputs:
    """These inputs are `scale` times the small ones. Each is made when it is first needed."""

    def __init__(self, folder: Path, scale: int) -> None:
        self.scale = scale
        self._folder = folder / f"{scale}x"

    @cached_property
    def run(self) -> Path:
        """Return a Rainbow run that has hardly begun."""
        return self._train("run", "rainbow", steps=64, eval_episodes=1)

    @cached_property
    def filmed_run(self) -> Path:
        """Return a run whose episodes are as long as its video is to be."""
        steps = VIDEO_STEPS * self.scale
        # A game of Freeway lasts 2,048 steps, however it is played.
        settings = {"env": "ALE/Freeway-v5", "max_episode_steps": steps}
        return self._train("filmed", "rainbow", steps=64, **settings)

    @cached_property
    def filled_run(self) -> Path:
        """Return a run that has only filled its replay."""
        steps = REPLAY_STEPS * self.scale
        return self._train("filled", "rainbow", steps=steps, warmup_steps=steps)

    @cached_property
    def dt_run(self) -> Path:
        """Return a DT-RWKV run that has hardly begun."""
        settings: dict[str, Any] = {"dataset": str(self.dataset), "steps": 1, "eval_episodes": 0}
        return playfield.train("dt-rwkv", out=self._folder / "dt", inline=True, **settings).path

    @cached_property
    def runs(self) -> Path:
        """Return a folder of runs, with two variants and a seed for each run."""
        for seed in range(RUNS * self.scale):
            copy = shutil.copytree(self.run, self._folder / "runs" / str(seed))
            config = yaml.safe_load((copy / "config.yaml").read_text())
            changes = {"seed": seed, "n_step": 1 + seed % 2}
            (copy / "config.yaml").write_text(yaml.safe_dump(config | changes))
        return self._folder / "runs"

    @cached_property
    def dataset(self) -> Path:
        """Return episodes of the untrained agent."""
        path = self._folder / "dataset"
        steps = DATASET_STEPS * self.scale
        data = playfield.record(self.run, path, episodes=steps // EPISODE_STEPS, inline=True)
        assert data.total_steps == steps
        return path

    @cached_property
    def minari(self) -> Path:
        """Return the dataset as Minari's."""
        launch("export", "minari", self.dataset, "--out", self._folder / "minari-v0")
        return self._folder / "minari-v0"

    @cached_property
    def dqn_replay(self) -> Path:
        """Return the dataset as a buffer of DQN Replay."""
        rows = DATASET_STEPS * self.scale // EPISODE_STEPS * (EPISODE_STEPS + 3) + 3
        write_buffer(DatasetFolder(self.dataset), self._folder / "Qbert/1/replay_logs", rows)
        return self._folder / "Qbert"

    @cached_property
    def atari_head(self) -> Path:
        """Return a game's folder of Atari-HEAD, with two trials."""
        root = self._folder / "head" / "qbert"
        for trial, (screens, rows) in enumerate(self._logs, 1):
            name = f"{trial}_AB_7_Jan-01-00-00-00"
            shutil.copytree(screens, root / name)
            lines = [f"AB_7_{n},0,0,50,{reward},{action}" for n, action, reward in rows]
            head = "frame_id,episode_id,score,duration(ms),unclipped_reward,action"
            (root / f"{name}.txt").write_text("\n".join([head, *lines]))
        return root

    @cached_property
    def grand_challenge(self) -> Path:
        """Return a folder of the Atari Grand Challenge, with two trajectories."""
        root = self._folder / "challenge"
        (root / "trajectories" / "qbert").mkdir(parents=True)
        for number, (screens, rows) in enumerate(self._logs):
            shutil.copytree(screens, root / "screens" / "qbert" / str(number))
            lines = [f"{n},{reward},0,0,{action}" for n, action, reward in rows]
            text = "\n".join(["frame,reward,score,terminal,action", *lines])
            (root / "trajectories" / "qbert" / f"{number}.txt").write_text(text)
        return root

    @cached_property
    def doom_hdf5(self) -> Path:
        """Return a folder of ViZDoom episodes in HDF5, each of 100 steps."""
        root = self._folder / "doom"
        root.mkdir(parents=True)
        settings = {"env": SCENARIO, "grayscale": False, "frame_size": 60, "frame_width": 80}
        with closing(make_envs(EnvConfig.model_validate(settings), [0])) as envs:
            actions = np.random.default_rng(0).integers(envs.spec.num_actions, size=101)
            frames = np.concatenate([envs.step(action[None]).frame for action in actions])
        views = envs.spec.obs.unpack(frames)
        for number in range(DOOM_STEPS * self.scale // 100):
            with h5py.File(root / f"{number}.hd5", "w") as file:
                file["screens"] = (views["screen"][:-1] / 127.5 - 1).astype(np.float32)
                file["variables"] = views["variables"][:-1]
                file["vars"] = np.sign(np.diff(views["variables"], axis=0))
                file["actions"] = np.eye(envs.spec.num_actions, dtype=np.float32)[actions[1:]]
        return root

    @cached_property
    def _logs(self) -> list[tuple[Path, list[tuple[int, int, int]]]]:
        """Return two logs of the game: screenshots, and rows of (frame, action, reward)."""
        ale = ALEInterface()
        ale.setInt("random_seed", 0)
        ale.loadROM(str(roms.get_rom_path("qbert")))
        screens = self._folder / "screens"
        screens.mkdir(parents=True)
        rows = []
        actions = np.random.default_rng(0).integers(6, size=LOG_ROWS * self.scale // 20).repeat(10)
        for frame, action in enumerate(actions.tolist()):
            cv2.imwrite(str(screens / f"{frame}.png"), ale.getScreenRGB()[..., ::-1])
            rows.append((frame, action, ale.act(action)))
            if ale.game_over():
                ale.reset_game()
        return [(screens, rows)] * 2

    def _train(self, name: str, algo: str, **settings: Any) -> Path:
        usual: dict[str, Any] = {"env": GAME, "max_episode_steps": EPISODE_STEPS}
        usual |= {"envs_per_actor": 2, "inline": True, "device": "cpu", "eval_episodes": 0}
        return playfield.train(algo, out=self._folder / name, **usual | settings).path
