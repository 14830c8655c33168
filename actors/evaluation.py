"""Scoring a policy on whole games."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from actors import seeds
from actors.config import EnvConfig
from actors.envs import make_envs
from actors.interfaces import EnvSpec, Memory, Policy, Seat, Sight, Weights
from actors.recording import Recorder
from actors.video import Film
from replay.frames import FrameStack
from replay.stores import Store

GAMES_AT_ONCE = 32


@dataclass(frozen=True)
class Evaluation:
    scores: list[float]
    lengths: list[int]
    capped: int  # games that the step limit ended
    protocol: dict[str, Any]
    video: bytes | None = None
    video_problem: str | None = None

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    def as_json(self) -> dict[str, Any]:
        names = ("mean", "scores", "lengths", "capped", "protocol")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        text = (
            f"mean {self.mean:.1f} over {len(self.scores)} games "
            f"(lowest {min(self.scores):g}, highest {max(self.scores):g})"
        )
        if self.capped:
            text += (
                f"; {self.capped} ended at the cap of {self.protocol['max_episode_steps']:,} steps"
            )
        return text


class Game:
    """One episode in an env of its own: a finished game then costs nothing, and short games
    cannot crowd out long ones."""

    def __init__(
        self, config: EnvConfig, seed: int, film: Film | None, record: Store | None
    ) -> None:
        self._recorder = Recorder(record) if record else None
        self.envs = make_envs(config, [seed], film=film is not None)
        self._stack = FrameStack(self.envs.spec.obs, 1)
        self._film = film
        self.length = 0
        self.memory: Memory = {}
        self.play(np.zeros(1, np.int64))

    def play(self, action: np.ndarray) -> None:
        step = self.envs.step(action)
        self.sight = Sight(self._stack.push(step.frame, step.first), step.reward, step.first)
        self.score = float(step.score[0])
        self.length = 0 if step.first[0] else self.length + 1  # a lost game starts over
        self.capped = bool(step.truncated[0])
        self.over = self.capped or bool(step.terminated[0])
        if self._film:
            self._film.shoot(self.envs)
        if self._recorder:
            self._recorder.note(action, step)
            self._recorder.flush()


def _play_once(policy: Policy, games: list[Game]) -> None:
    sight = Sight(*map(np.concatenate, zip(*(game.sight for game in games), strict=True)))
    memory = {
        name: np.concatenate([game.memory[name] for game in games]) for name in games[0].memory
    }
    actions, _, memory = policy.act(sight, memory)
    for row, game in enumerate(games):
        game.memory = {name: column[row : row + 1] for name, column in memory.items()}
        game.play(actions[row : row + 1])


class Evaluator:
    """Plays in short slices, so that its caller stays in control through a long game."""

    def __init__(
        self,
        config: EnvConfig,
        make_policy: Callable[[EnvSpec, Seat], Policy],
        threads: int,
        record: Store | None = None,
    ) -> None:
        self._config, self._record = config, record
        self._make_policy = make_policy
        self._threads = threads
        self._playing: Generator[Evaluation | None, None, None] | None = None

    def start(self, weights: Weights, episodes: int, seed: int, film: bool) -> None:
        """Begin an evaluation, dropping any unfinished one. `film` records the first game."""
        self.close()
        self._playing = self._play(weights, episodes, seed, Film() if film else None)

    def advance(self, seconds: float = 1.0) -> Evaluation | None:
        """Play for about this long. Returns the result once every game is over."""
        assert self._playing is not None
        deadline = time.monotonic() + seconds
        while (result := next(self._playing)) is None and time.monotonic() < deadline:
            pass
        return result

    def close(self) -> None:
        if self._playing is not None:
            self._playing.close()

    def _play(
        self, weights: Weights, episodes: int, seed: int, film: Film | None
    ) -> Generator[Evaluation | None, None, None]:
        scores, lengths, capped = [0.0] * episodes, [0] * episodes, 0
        live: dict[int, Game] = {}
        begun = 0
        try:
            while live or begun < episodes:
                if begun < episodes and len(live) < GAMES_AT_ONCE:
                    game_seed = seeds.derive(seed, "evaluation game", begun)
                    filmed = film if begun == 0 else None
                    live[begun] = Game(self._config, game_seed, filmed, self._record)
                    if begun == 0:
                        spec = live[0].envs.spec
                        seat = Seat(seeds.derive(seed, "evaluation policy"), self._threads)
                        policy = self._make_policy(spec, seat)
                        policy.load(weights)
                    live[begun].memory = policy.memory(1)
                    begun += 1
                _play_once(policy, list(live.values()))
                for number, game in list(live.items()):
                    if game.over:
                        scores[number], lengths[number] = game.score, game.length
                        capped += game.capped
                        live.pop(number).envs.close()
                yield None
        finally:
            for game in live.values():
                game.envs.close()
            video = film.finish() if film else None
        problem = film.problem if film else None
        yield Evaluation(scores, lengths, capped, spec.protocol, video, problem)
