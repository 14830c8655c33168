"""Scoring a policy on whole games."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from actors import seeds
from actors.config import EnvConfig
from actors.envs import make_envs
from actors.interfaces import Ensemble, EnvSpec, Memory, Narrator, Policy, Seat, Sight, Weights
from actors.recording import Recorder
from actors.video import Film, titled
from actors.window import Window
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
    players: list[str] = field(default_factory=list)  # of each game, if the policy has several

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def means(self) -> dict[str, float]:
        """Of each player."""
        names = dict.fromkeys(self.players)
        return {name: fmean(self.scores[n :: len(names)]) for n, name in enumerate(names)}

    def as_json(self) -> dict[str, Any]:
        names: tuple[str, ...] = ("mean", "scores", "lengths", "capped", "protocol")
        names += ("players", "means") if self.players else ()
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        text = (
            f"mean {self.mean:.1f} over {len(self.scores)} games "
            f"(lowest {min(self.scores):g}, highest {max(self.scores):g})"
        )
        if len(self.means) > 1:
            text += "; " + ", ".join(f"{name}: {mean:.1f}" for name, mean in self.means.items())
        if self.capped:
            text += (
                f"; {self.capped} ended at the cap of {self.protocol['max_episode_steps']:,} steps"
            )
        return text


class Game:
    """One episode in an env of its own: a finished game then costs nothing, and short games
    cannot crowd out long ones."""

    def __init__(self, config: EnvConfig, seed: int, seen: bool, record: Store | None) -> None:
        self._recorder = Recorder(record) if record else None
        self.envs = make_envs(config, [seed], film=seen)
        self._stack = FrameStack(self.envs.spec.obs, 1)
        self._screen: np.ndarray | None = None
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
        self._screen = None
        if self._recorder:
            self._recorder.note(action, step)
            self._recorder.flush()

    def screen(self) -> np.ndarray:
        """It is kept, since a game that is over stays in the picture beside others."""
        if self._screen is None:
            self._screen = self.envs.render()
        return self._screen


def _memory_of(policy: Policy, player: int) -> Memory:
    return policy.memory_of(player) if isinstance(policy, Ensemble) else policy.memory(1)


def _side_by_side(games: list[Game], policy: Policy, names: Sequence[str]) -> np.ndarray:
    pictures = []
    for game, name in zip(games, names, strict=True):
        screen = titled(game.screen(), f"{name}: {game.score:g}") if name else game.screen()
        narrates = isinstance(policy, Narrator) and policy.narrate
        pictures.append(narrates(screen, game.sight, game.memory) if narrates else screen)
    return np.hstack(pictures)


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

    def start(
        self, weights: Weights, episodes: int, seed: int, film: bool, window: Window | None = None
    ) -> None:
        """Begin an evaluation, dropping any unfinished one. Each of the policy's players gets the
        same `episodes` games. `film` records the first, and a `window` shows all in turn."""
        self.close()
        self._playing = self._play(weights, episodes, seed, Film() if film else None, window)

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
        self, weights: Weights, episodes: int, seed: int, film: Film | None, window: Window | None
    ) -> Generator[Evaluation | None, None, None]:
        results: dict[int, tuple[float, int, bool]] = {}
        live: dict[int, Game] = {}
        shown: list[Game] = []

        def begin(episode: int, seen: bool) -> Game:
            game_seed = seeds.derive(seed, "evaluation game", episode)
            live[len(results) + len(live)] = game = Game(
                self._config, game_seed, seen, self._record
            )
            return game

        def show() -> None:
            if film and min(live) < len(names):
                film.shoot(draw)
            if window and window.is_open:
                window.show(draw())

        try:
            spec = begin(0, bool(film or window)).envs.spec
            seat = Seat(seeds.derive(seed, "evaluation policy"), self._threads)
            (policy := self._make_policy(spec, seat)).load(weights)
            names = policy.names if isinstance(policy, Ensemble) else [""]
            draw, begun = partial(_side_by_side, shown, policy, names), 0
            while live or begun < episodes:
                watched = bool(window and window.is_open)
                room = not live if watched else len(live) < GAMES_AT_ONCE
                if not begun or (begun < episodes and room):
                    seen = watched or bool(film and not begun)
                    games = list(live.values()) if not begun else []
                    games += [begin(begun, seen) for _ in names[len(games) :]]
                    for player, game in enumerate(games):
                        game.memory = _memory_of(policy, player)
                    begun += 1
                    if seen:
                        shown[:] = games
                        show()
                _play_once(policy, list(live.values()))
                show()
                for number, game in list(live.items()):
                    if game.over:
                        results[number] = game.score, game.length, game.capped
                        live.pop(number).envs.close()
                yield None
        finally:
            for game in live.values():
                game.envs.close()
            video = film.finish() if film else None
        scores, lengths, capped = zip(*(results[n] for n in sorted(results)), strict=True)
        players = list(names) * episodes if isinstance(policy, Ensemble) else []
        problem = film.problem if film else None
        yield Evaluation(
            list(scores), list(lengths), sum(capped), spec.protocol, video, problem, players
        )
