"""A run may record into a dataset, to which no other run ever adds."""

from pathlib import Path

from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import is_inside
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import LocalStore, check_place, copy, is_uri, store_at
from playfield.replay.datasets.dataset import HEADER, DatasetFolder, Header


def check_new_dataset(place: str, run: RunFolder) -> None:
    """Refuse a `--record` folder that cannot be this run's."""
    if is_inside(run, place) or run.path.resolve().is_relative_to(Path(place).resolve()):
        raise InputError(f"record = {place}: should be apart from the run folder")
    check_place(place, "choose another --record")


def other_owner(place: str, header: Header, run: RunFolder, chosen: bool) -> str | None:
    """Return the other run that records into this dataset, if there is one.

    A copy of a run has the original's settings. A run that was moved has left no original behind,
    though of a dataset at a URI only the user can know that, and says so by having `chosen` it.
    """
    owner = header.recorded_by
    if owner == run.full_place or is_inside(run.top, place):
        return None
    if owner is None:
        is_ours = chosen or _was_last_to_record(run, place)
        return None if is_ours else "that this one may be a copy of"
    may_be_elsewhere = (is_uri(place) or is_uri(owner)) and not chosen
    return owner if may_be_elsewhere or RunFolder(Path(owner)).config_file.exists() else None


def _was_last_to_record(run: RunFolder, place: str) -> bool:
    """A dataset of format 1 names no run. Its run wrote config.yaml before its newest games, while
    a copy's file was made after them."""
    if is_uri(place):
        return False
    made = run.config_file.stat().st_ctime_ns
    return all(part.stat().st_mtime_ns > made for part in DatasetFolder(Path(place)).parts()[-1:])


def branch_dataset(place: str, folder: Path) -> None:
    """Copy the games so far into a folder of the run's own, unless that has been done."""
    source, target = store_at(place), LocalStore(folder)
    if HEADER not in target.sizes():
        copy(source, target, sorted(source.sizes(), key=HEADER.__eq__))
