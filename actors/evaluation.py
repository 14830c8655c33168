"""Scoring a policy on whole games."""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from playfield.actors import seeds
from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.episode import EvaluationEpisode, Move
from playfield.actors.interfaces import ActorContext, TimeStep, Weights
from playfield.actors.video.film import Film, titled
from playfield.actors.video.window import Window
from playfield.replay.common.errors import fitting
from playfield.replay.common.handle import Worker
from playfield.replay.common.stores import Store
from playfield.replay.common.text import score_text

if TYPE_CHECKING:
    from playfield.actors.runner import PolicyRunner

GAMES_AT_ONCE = 32
_NO_FILM = None, None


@dataclass(frozen=True)
class Evaluation:
    scores: list[float]
    lengths: list[int]
    capped: int  # games that the step limit ended
    distinct: int  # games that differ from each other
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
        names: tuple[str, ...] = ("mean", "scores", "lengths", "capped", "distinct", "protocol")
        names += ("players", "means") if self.players else ()
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        text = (
            f"mean {score_text(self.mean)} over {len(self.scores)} games, {self.distinct} of them "
            f"distinct (lowest {min(self.scores):g}, highest {max(self.scores):g})"
        )
        if len(self.means) > 1:
            each = (f"{name}: {score_text(mean)}" for name, mean in self.means.items())
            text += "; " + ", ".join(each)
        if self.capped:
            text += (
                f"; {self.capped} ended at the cap of {self.protocol['max_episode_steps']:,} steps"
            )
        return text


def _side_by_side(
    games: list[EvaluationEpisode], policy: "PolicyRunner", names: Sequence[str]
) -> np.ndarray:
    pictures = []
    for game, name in zip(games, names, strict=True):
        screen = titled(game.screen(), f"{name}: {game.score:g}") if name else game.screen()
        pictures.append(policy.narrate(screen, game.timestep, game.state))
    return np.hstack(pictures)


def _play_once(policy: "PolicyRunner", games: list[EvaluationEpisode]) -> None:
    timestep = TimeStep(*map(np.concatenate, zip(*(game.timestep for game in games), strict=True)))
    state = {name: np.concatenate([game.state[name] for game in games]) for name in games[0].state}
    actions, _, state = policy.act(timestep, state)
    for row, game in enumerate(games):
        own = {name: column[row : row + 1] for name, column in state.items()}
        game.move(actions[row : row + 1], own, policy.narrates)


class Evaluator(Worker):
    """Plays in short slices, so that its caller stays in control through a long game."""

    def __init__(
        self,
        config: EnvConfig,
        make_policy: "Callable[[EnvSpec, ActorContext], PolicyRunner]",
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
        self._playing = self._play(weights, episodes, seed, film, window)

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
        self, weights: Weights, episodes: int, seed: int, film: bool, window: Window | None
    ) -> Generator[Evaluation | None, None, None]:
        results: dict[int, tuple[float, int, bool, bytes]] = {}
        live: dict[int, EvaluationEpisode] = {}
        shown: list[EvaluationEpisode] = []
        scripts: list[deque[Move]] = []  # of each player's first game

        def begin(episode: int, seen: bool) -> EvaluationEpisode:
            game = EvaluationEpisode(self._config, _seed_of(seed, episode), seen, self._record)
            if film and episode == 0:
                scripts.append(game.keep_moves())
            live[len(results) + len(live)] = game
            return game

        def show() -> None:
            if window and window.is_open:
                window.show(_side_by_side(shown, policy, names))

        try:
            spec = begin(0, bool(window)).envs.spec
            context = ActorContext(seeds.derive(seed, "evaluation policy"), self._threads)
            policy = self._make_policy(spec, context)
            with fitting():
                policy.load(weights)
            names, begun = policy.players or [""], 0
            while live or begun < episodes:
                watched = bool(window and window.is_open)
                room = not live if watched else len(live) < GAMES_AT_ONCE
                if not begun or (begun < episodes and room):
                    games = list(live.values()) if not begun else []
                    games += [begin(begun, watched) for _ in names[len(games) :]]
                    for player, game in enumerate(games):
                        game.state = policy.initial_state_of(player)
                    begun += 1
                    shown[:] = games
                    show()
                _play_once(policy, list(live.values()))
                show()
                for number, game in list(live.items()):
                    if game.over:
                        results[number] = game.score, game.length, game.capped, game.fingerprint()
                        live.pop(number).close()
                yield None
        finally:
            with ExitStack() as closing:  # each of them, even if one cannot be recorded
                for game in live.values():
                    closing.callback(game.close)
        video, problem = (yield from self._film(policy, names, seed, scripts)) if film else _NO_FILM
        scores, lengths, capped, prints = zip(*(results[n] for n in sorted(results)), strict=True)
        players = list(policy.players) * episodes
        counts = sum(capped), len(set(prints))
        yield Evaluation(
            list(scores), list(lengths), *counts, spec.protocol, video, problem, players
        )

    def _film(
        self, policy: "PolicyRunner", names: Sequence[str], seed: int, scripts: list[deque[Move]]
    ) -> Generator[None, None, tuple[bytes | None, str | None]]:
        """Play the first game again, and return its video or the reason that there is none.

        Rendering may change what an env does, so no game that is scored is rendered.
        """
        film, games = Film(), list[EvaluationEpisode]()
        draw = partial(_side_by_side, games, policy, names)
        try:
            with film.noting_problems():
                for player, script in enumerate(scripts):
                    games.append(
                        game := EvaluationEpisode(
                            self._config, _seed_of(seed, 0), True, None, script
                        )
                    )
                    game.state = policy.initial_state_of(player)
                film.shoot(draw)
                while not film.problem and (going := [each for each in games if not each.over]):
                    _play_once(policy, going)
                    film.shoot(draw)
                    yield None
        finally:
            for game in games:
                game.close()
            video = film.finish()
        return video, film.problem


def _seed_of(seed: int, episode: int) -> int:
    return seeds.derive(seed, "evaluation game", episode)
