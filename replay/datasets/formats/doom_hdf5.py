"""ViZDoom episodes in HDF5: a file for each, with screens, variables, actions and their changes."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.episode import Episode

MAX_STEPS, MAX_SIDE = 1_000_000, 2048
_NAMES = "screens", "variables", "actions", "vars"
_PIECE_STEPS = 32
Pack = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from screens and variables to frames


def find_files(source: Path) -> list[Path]:
    """In the order of the numbers in their names."""
    paths = [source] if source.is_file() else source.rglob("[!.]*")
    if not (found := [path for path in paths if path.suffix.lower() in (".hd5", ".h5", ".hdf5")]):
        raise InputError(f"{source} has no .hd5 file")
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


@contextmanager
def _opened(path: Path) -> Iterator[list[h5py.Dataset]]:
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
    """None for an empty one. Its actions are one-hot over the env's `actions`, or over its
    `buttons` where each of those is one action."""
    with _opened(path) as (screens, *small):
        steps, shapes = len(screens), [each.shape for each in (screens, *small)]
        if not steps:
            return None
        if len(shapes[0]) != 4 or shapes[0][1] != 3 or max(shapes[0][2:]) > MAX_SIDE:
            raise InputError(f"{path} has screens of {shapes[0]}, and not (T, 3, H, W)")
        if steps > MAX_STEPS:
            raise InputError(f"{path} has more than {MAX_STEPS:,} steps")
        if not shapes[1] == shapes[3] == (steps, variables):
            raise InputError(
                f"{path} has variables {shapes[1]} and vars {shapes[3]}, and not {steps} of the "
                f"env's {variables}; --doom-variables names them"
            )
        if shapes[2] not in ((steps, actions), (steps, buttons) if actions == buttons + 1 else ()):
            raise InputError(
                f"{path} has actions {shapes[2]}, and not {steps} of the env's {buttons} buttons "
                f"or {actions} actions"
            )
        before, pressed, moved = (np.asarray(each, np.float32) for each in small)
    if not np.isin(pressed, (0, 1)).all() or (pressed.sum(1) > 1).any():
        raise InputError(f"{path} has an action that is not one-hot")
    # The last step's result was not kept, but the way that each variable went was.
    values = np.concatenate([before, before[-1:] + moved[-1:]])
    if not np.array_equal(np.sign(np.diff(values, axis=0)), moved):
        raise InputError(f"{path}: vars are not the changes of its variables")
    taken = (pressed.argmax(1) + (pressed.shape[1] != actions)) * pressed.any(1)

    def frames() -> Iterator[np.ndarray]:
        with _opened(path) as (screens, *_):
            for start in range(0, steps, _PIECE_STEPS):
                piece = np.asarray(screens[start : start + _PIECE_STEPS], np.float32)
                if not (np.abs(piece) <= 1.01).all():
                    raise InputError(f"{path} has screens that are not scaled to [-1, 1]")
                images = ((piece + 1) * 127.5).round().clip(0, 255).astype(np.uint8)
                yield pack(images, values[start : start + len(piece)])
        yield pack(images[-1:], values[-1:])

    return Episode(taken, np.zeros(steps), False, frames, name=path.stem)
