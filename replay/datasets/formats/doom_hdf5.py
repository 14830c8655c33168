"""ViZDoom episodes in HDF5: a file for each, with screens, variables, actions and their changes."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.episode import Episode

MAX_STEPS = 1_000_000
MAX_SIDE = 2048
_NAMES = "screens", "variables", "actions", "vars"
_PIECE_STEPS = 32
Pack = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from screens and variables to frames


def find_files(source: Path) -> list[Path]:
    """Return the HDF5 files in or under `source`, in the order of the numbers in their names."""
    paths = [source] if source.is_file() else source.rglob("[!.]*")
    found = [path for path in paths if path.suffix.lower() in (".hd5", ".h5", ".hdf5")]
    if not found:
        raise InputError(f"{source} has no .hd5 file")
    return sorted(found, key=_with_padded_numbers)


def _with_padded_numbers(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


@contextmanager
def _opened(path: Path) -> Iterator[list[h5py.Dataset]]:
    """Yield the file's arrays in the order of `_NAMES`, and name the file in any error."""
    try:
        with h5py.File(path, "r") as file:
            # A link or an external dataset would read other files of this machine.
            own = [n for n in _NAMES if isinstance(file.get(n, getlink=True), h5py.HardLink)]
            arrays = [file[name] for name in own if isinstance(file[name], h5py.Dataset)]
            if len(arrays) < len(_NAMES) or any(a.external or a.is_virtual for a in arrays):
                raise InputError(f"{path} should itself hold {', '.join(_NAMES)}")
            yield arrays
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def read(path: Path, variables: int, buttons: int, actions: int, pack: Pack) -> Episode | None:
    """Return a file's episode, or None if it is empty.

    Its actions are one-hot over the env's `actions`, or over its `buttons` where each of those is
    one action.
    """
    with _opened(path) as arrays:
        steps = len(arrays[0])
        if not steps:
            return None
        _check_shapes(path, arrays, variables, buttons, actions)
        before, pressed, moved = (np.asarray(array, np.float32) for array in arrays[1:])
    if not np.isin(pressed, (0, 1)).all() or (pressed.sum(1) > 1).any():
        raise InputError(f"{path} has an action that is not one-hot")
    # The last step's result was not kept, but the way that each variable went was.
    values = np.concatenate([before, before[-1:] + moved[-1:]])
    if not np.array_equal(np.sign(np.diff(values, axis=0)), moved):
        raise InputError(f"{path}: vars are not the changes of its variables")
    first_action = 0 if pressed.shape[1] == actions else 1  # action 0 presses no button
    taken = np.where(pressed.any(1), first_action + pressed.argmax(1), 0)

    def frames() -> Iterator[np.ndarray]:
        with _opened(path) as (screens, *_):
            for start in range(0, steps, _PIECE_STEPS):
                piece = np.asarray(screens[start : start + _PIECE_STEPS], np.float32)
                if not (np.abs(piece) <= 1.01).all():
                    raise InputError(f"{path} has screens that are not scaled to [-1, 1]")
                images = ((piece + 1) * 127.5).round().clip(0, 255).astype(np.uint8)
                yield pack(images, values[start : start + len(piece)])
        yield pack(images[-1:], values[-1:])

    return Episode(taken, np.zeros(steps), terminated=False, frames=frames, name=path.stem)


def _check_shapes(
    path: Path, arrays: list[h5py.Dataset], variables: int, buttons: int, actions: int
) -> None:
    screens, before, pressed, moved = (array.shape for array in arrays)
    steps = screens[0]
    if len(screens) != 4 or screens[1] != 3 or max(screens[2:]) > MAX_SIDE:
        raise InputError(f"{path} has screens of {screens}, and not (T, 3, H, W)")
    if steps > MAX_STEPS:
        raise InputError(f"{path} has more than {MAX_STEPS:,} steps")
    if not before == moved == (steps, variables):
        raise InputError(
            f"{path} has variables {before} and vars {moved}, and not {steps} of the "
            f"env's {variables}; --doom-variables names them"
        )
    allowed = [(steps, actions)]
    if actions == buttons + 1:  # each button is an action, and so is pressing none
        allowed.append((steps, buttons))
    if pressed not in allowed:
        raise InputError(
            f"{path} has actions {pressed}, and not {steps} of the env's {buttons} buttons "
            f"or {actions} actions"
        )
