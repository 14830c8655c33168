"""A policy is scored here on whole episodes."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from typing_extensions import override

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

EPISODES_AT_ONCE = 32


@dataclass(frozen=True)
class Evaluation:
    """An evaluation holds each episode's score and length, and the protocol that was played."""

    scores: list[float]
    lengths: list[int]
    capped: int  # episodes that the step limit ended
    distinct: int  # episodes that differ from each other
    protocol: dict[str, Any]
    video: bytes | None = None
    video_problem: str | None = None
    players: list[str] = field(default_factory=list)  # of each episode, if the policy has several

    @property
    def mean(self) -> float:
        """Return the mean score of all episodes."""
        return fmean(self.scores)

    @property
    def means(self) -> dict[str, float]:
        """Return each player's mean score, if the policy has several players."""
        names = dict.fromkeys(self.players)
        return {name: fmean(self.scores[n :: len(names)]) for n, name in enumerate(names)}

    def as_json(self) -> dict[str, Any]:
        """Return the results as JSON values, without the video."""
        names = ["mean", "scores", "lengths", "capped", "distinct", "protocol"]
        if self.players:
            names += ["players", "means"]
        return {name: getattr(self, name) for name in names}

    @override
    def __str__(self) -> str:
        text = (
            f"mean {score_text(self.mean)} over {len(self.scores)} episodes, "
            f"{self.distinct} of them distinct "
            f"(lowest {min(self.scores):g}, highest {max(self.scores):g})"
        )
        if len(self.scores) == 1:
            text = f"score {score_text(self.mean)} in one episode"
        if len(self.means) > 1:
            each = (f"{name}: {score_text(mean)}" for name, mean in self.means.items())
            text += "; " + ", ".join(each)
        if self.capped:
            text += (
                f"; {self.capped} ended at the cap of {self.protocol['max_episode_steps']:,} steps"
            )
        return text


class _Result(NamedTuple):
    """This much is kept of an episode that is over."""

    score: float
    length: int
    capped: bool
    fingerprint: bytes


def _side_by_side(
    episodes: list[EvaluationEpisode], policy: "PolicyRunner", names: Sequence[str]
) -> np.ndarray:
    """Return one picture of each player's episode."""
    pictures = []
    for episode, name in zip(episodes, names, strict=True):
        screen = episode.screen()
        if name:
            screen = titled(screen, f"{name}: {episode.score:g}")
        pictures.append(policy.narrate(screen, episode.timestep, episode.state))
    return np.hstack(pictures)


def _play_once(policy: "PolicyRunner", episodes: list[EvaluationEpisode]) -> None:
    """Take one step in each episode, with one call of the policy."""
    columns = zip(*(episode.timestep for episode in episodes), strict=True)
    timestep = TimeStep(*map(np.concatenate, columns))
    state = {
        name: np.concatenate([episode.state[name] for episode in episodes])
        for name in episodes[0].state
    }
    actions, _, next_state = policy.act(timestep, state)
    for row, episode in enumerate(episodes):
        own_state = {name: column[row : row + 1] for name, column in next_state.items()}
        episode.move(actions[row : row + 1], own_state, policy.narrates)


def _close_all(episodes: Iterable[EvaluationEpisode]) -> None:
    """Close each episode, even if one cannot be recorded."""
    with ExitStack() as stack:
        for episode in episodes:
            stack.callback(episode.close)


class Evaluator(Worker):
    """The evaluator plays in short slices, so that its caller stays in control throughout."""

    def __init__(
        self,
        config: EnvConfig,
        make_policy: "Callable[[EnvSpec, ActorContext], PolicyRunner]",
        threads: int,
        record: Store | None = None,
    ) -> None:
        self._config = config
        self._record = record
        self._make_policy = make_policy
        self._threads = threads
        self._playing: Generator[Evaluation | None, None, None] | None = None

    def start(
        self, weights: Weights, episodes: int, seed: int, film: bool, window: Window | None = None
    ) -> None:
        """Begin an evaluation, dropping any unfinished one. Each of the policy's players gets the
        same `episodes`. `film` records the first, and a `window` shows all in turn."""
        import torch

        self.close()
        self._playing = self._play(weights, episodes, seed, film, window)
        self._random_state = torch.Generator().manual_seed(seed).get_state()

    def advance(self, seconds: float = 1.0) -> Evaluation | None:
        """Play for about this long, and return the result once every episode is over."""
        import torch

        assert self._playing is not None
        deadline = time.monotonic() + seconds
        # A plug-in may draw from torch's global generator, which an inline run's learner uses too.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random_state)
            result = next(self._playing)
            while result is None and time.monotonic() < deadline:
                result = next(self._playing)
            self._random_state = torch.get_rng_state()
        return result

    @override
    def close(self) -> None:
        if self._playing is not None:
            self._playing.close()

    def _play(
        self, weights: Weights, episodes: int, seed: int, film: bool, window: Window | None
    ) -> Generator[Evaluation | None, None, None]:
        """Yield None after each step, and the evaluation at the end."""
        results: dict[int, _Result] = {}
        live: dict[int, EvaluationEpisode] = {}  # both by the order in which the episodes began
        scripts: list[deque[Move]] = []  # of each player's first episode

        def begin(index: int, seen: bool) -> EvaluationEpisode:
            episode = EvaluationEpisode(self._config, _seed_of(seed, index), seen, self._record)
            if film and index == 0:
                scripts.append(episode.keep_moves())
            live[len(results) + len(live)] = episode
            return episode

        def show() -> None:
            if window and window.is_open:
                window.show(_side_by_side(newest, policy, names))

        try:
            # The policy needs the env's spec, so the first episode begins before there is one.
            newest = [begin(0, seen=window is not None)]
            spec = newest[0].envs.spec
            policy = self._loaded_policy(spec, weights, seed, episodes)
            names = policy.players or [""]
            begun = 0  # episodes of each player
            while live or begun < episodes:
                watched = window is not None and window.is_open
                has_room = len(live) < (1 if watched else EPISODES_AT_ONCE)
                if begun == 0 or (begun < episodes and has_room):
                    if begun > 0:
                        newest = []
                    while len(newest) < len(names):
                        newest.append(begin(begun, watched))
                    for player, episode in enumerate(newest):
                        episode.state = policy.initial_state_of(player)
                    begun += 1
                    show()
                _play_once(policy, list(live.values()))
                show()
                for number, episode in list(live.items()):
                    if episode.over:
                        results[number] = _Result(
                            episode.score, episode.length, episode.capped, episode.fingerprint()
                        )
                        live.pop(number).close()
                yield None
        finally:
            _close_all(live.values())

        video = problem = None
        if film:
            video, problem = yield from self._film(policy, names, seed, scripts)
        in_order = [results[number] for number in sorted(results)]
        yield Evaluation(
            scores=[result.score for result in in_order],
            lengths=[result.length for result in in_order],
            capped=sum(result.capped for result in in_order),
            distinct=len({result.fingerprint for result in in_order}),
            protocol=spec.protocol,
            video=video,
            video_problem=problem,
            players=list(policy.players) * episodes,
        )

    def _loaded_policy(
        self, spec: EnvSpec, weights: Weights, seed: int, episodes: int
    ) -> "PolicyRunner":
        own_seed = seeds.derive(seed, "evaluation policy")
        context = ActorContext(own_seed, self._threads, has_one_env=episodes == 1)
        policy = self._make_policy(spec, context)
        with fitting():
            policy.load(weights)
        return policy

    def _film(
        self, policy: "PolicyRunner", names: Sequence[str], seed: int, scripts: list[deque[Move]]
    ) -> Generator[None, None, tuple[bytes | None, str | None]]:
        """Play the first episode again, and return its video or the reason that there is none.

        Rendering may change what an env does, so no episode that is scored is rendered.
        """
        film = Film()
        episodes: list[EvaluationEpisode] = []
        draw = partial(_side_by_side, episodes, policy, names)
        try:
            with film.noting_problems():
                for player, script in enumerate(scripts):
                    episode = EvaluationEpisode(
                        self._config, _seed_of(seed, 0), seen=True, record=None, script=script
                    )
                    episodes.append(episode)
                    episode.state = policy.initial_state_of(player)
                film.shoot(draw)
                while not film.problem and not all(episode.over for episode in episodes):
                    going = [each for each in episodes if not each.over]
                    if needing := [each for each in going if not each.repeat_move()]:
                        _play_once(policy, needing)
                    film.shoot(draw)
                    yield None
        finally:
            for episode in episodes:
                episode.close()
            video = film.finish()
        return video, film.problem


def _seed_of(seed: int, episode: int) -> int:
    return seeds.derive(seed, "evaluation game", episode)  # other words would give other seeds
