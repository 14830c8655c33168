"""A program is trusted only once its replays have done what eager calls do."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor

from .recorder import put_back
from .recording import Program, Recording, Values
from .snapshot import Snapshot

# These are shares of what the eager call changed. A compiler rounds at other places in bf16, and
# Adam magnifies that wherever a gradient is all but zero.
_TYPICAL_ERROR = 0.1
_LARGEST_ERROR = 0.5
_ROUNDING = 0.01  # of a tensor's own size


def compare(
    recording: Recording,
    program: Program,
    eager: Callable[[], Values],
    arguments: Values,
    owner: object,
) -> tuple[Values, bool]:
    """Replay a call, undo that, and make it eagerly. Return its results, and whether both agree."""
    state = Snapshot(owner, restorable=True)
    given = [each for each in arguments.values() if isinstance(each, Tensor)]
    originals = [(each, each.clone()) for each in (*recording.kept, *given)]
    seeds = [generator.get_state() for generator in recording.generators]
    replayed: list[Any] | None
    try:
        replayed = [*recording.replay(program, arguments, state).values()]
        replayed += map(state.read, recording.carried)
        replayed_kept = [each.clone() for each in recording.kept]
    except RuntimeError:
        replayed = None
    finally:
        put_back(originals)
        state.restore()
        for generator, seed in zip(recording.generators, seeds, strict=True):
            generator.set_state(seed)
    results = eager()
    state = Snapshot(owner)
    if replayed is None or list(results) != recording.results or not recording.suits(state):
        return results, False
    expected = [*results.values(), *map(state.read, recording.carried)]
    errors = [_error(a, b, 0, _ROUNDING) for a, b in zip(replayed, expected, strict=True)]
    errors += [
        _error(a, b, start, 1e-6) for a, (b, start) in zip(replayed_kept, originals, strict=False)
    ]
    return results, _are_small(errors)


def _error(replayed: Any, eager: Any, start: Any, least: float) -> tuple[float, float, float]:
    """Return the root mean squares of the error and of the change, and the error to overlook."""
    if not isinstance(eager, Tensor):
        return float(replayed != eager), 0, 0
    if replayed.shape != eager.shape:
        return 1, 0, 0
    a, b, c = (
        torch.as_tensor(x).detach().float().nan_to_num(0, 0, 0) for x in (replayed, eager, start)
    )
    sizes = torch.stack([(a - b).norm(), (b - c).norm(), b.norm()]) / max(b.numel(), 1) ** 0.5
    error, change, size = sizes.tolist()
    is_left_out = isinstance(start, Tensor) and torch.equal(replayed, start)
    return error, change, 0 if is_left_out else _ROUNDING * size + least


def _are_small(errors: Sequence[tuple[float, float, float]]) -> bool:
    shares = [error / change for error, change, _ in errors if change]
    is_typical = not shares or median(shares) <= _TYPICAL_ERROR
    return is_typical and all(e <= _LARGEST_ERROR * change + rest for e, change, rest in errors)
