"""As a command ends, the driver lets workers with envs finish, but does not wait long for them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from playfield.actors.actor import Actor
from playfield.cluster.backends.backend import Backend
from playfield.replay.common import clock
from playfield.replay.common.errors import WorkerLostError
from playfield.replay.common.handle import Future, Handle, Worker

EXIT_PATIENCE_SECONDS = 10  # whoever sent a signal will not wait long for a stuck env
_RECORDING_SECONDS = 60  # once the run is saved, a slow env may take longer
_CLOSING_SECONDS = 5


def watch_envs(
    backend: Backend, stall_seconds: float, signals: Sequence[int]
) -> AbstractContextManager[None]:
    """Give up on an env that stalls, and much sooner once a signal has come."""
    hurried = min(stall_seconds, EXIT_PATIENCE_SECONDS)
    return backend.watching(lambda: hurried if signals else stall_seconds)


def finish_recording(
    backend: Backend,
    actors: Sequence[Handle[Actor]],
    stall_seconds: float,
    hurry: Callable[[], bool],
) -> int:
    """Have the actors record their last episodes: to their ends, or as they stand in a `hurry`.
    Return how many of them did not answer."""

    def ask(actor: Handle[Actor]) -> Future[bool]:
        return actor.call(Actor.finish_recording, not hurry())

    calls = {ask(actor): actor for actor in actors}
    heard = clock.now()
    errors = []
    lost = 0
    while calls:
        for future in backend.wait(list(calls), timeout=0.25):
            actor = calls.pop(future)
            heard = clock.now()
            try:
                if not future.result():
                    calls[ask(actor)] = actor
            except WorkerLostError:
                lost += 1
            except Exception as error:  # the other actors' episodes are still worth having
                errors.append(error)
        patience = min(stall_seconds, _RECORDING_SECONDS) if hurry() else stall_seconds
        if clock.now() - heard > patience:
            break
    if errors:
        raise errors[0]
    return lost + len(calls)


def close_all(backend: Backend, players: Sequence[Handle[Worker]]) -> None:
    """Let envs release what they hold, then end their workers."""
    deadline = clock.now() + _CLOSING_SECONDS
    with backend.watching(lambda: _CLOSING_SECONDS):
        for closing in [player.call(Worker.close) for player in players]:
            backend.wait([closing], timeout=max(0, deadline - clock.now()))
    for player in players:
        backend.kill(player)
