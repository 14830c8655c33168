"""The `export` command for datasets. What it makes gets its name only once it is whole."""

from collections.abc import Callable, Iterable
from pathlib import Path

from playfield.cluster.backends.backend import this_machine
from playfield.cluster.terminal import Terminal
from playfield.replay.common.errors import InputError, unknown
from playfield.replay.common.files import check_unused, whole_folder
from playfield.replay.common.stores import is_uri, local_path
from playfield.replay.datasets.dataset import DatasetFolder, Header
from playfield.replay.datasets.episode import Episode, counted

Writer = Callable[[Path, Iterable[Episode]], None]  # fills a folder
_MOST_THREADS = 8  # each holds about 100 MB


def export_data(name: str, place: str, target: str, view_name: str | None) -> int:
    """Write the dataset at `place` to a new folder in the format `name`. Return the exit code."""
    formats = {"minari": _to_minari, "rllib": _to_rllib}
    if is_uri(target):
        raise InputError(f"out = {target}: an export is written to a local folder")
    out = Path(target)
    check_unused(out, "choose another --out")
    dataset = DatasetFolder(local_path(place))
    header = dataset.header
    index = dataset.index()
    steps = sum(entry.steps for entries in index.values() for entry in entries)
    if not steps:
        raise InputError(f"{place} has no episode")
    write, advice = formats[name](header, out, view_name)
    dataset.verify()
    terminal = Terminal()
    with whole_folder(out) as folder, terminal.bar("steps", steps) as advance:
        write(folder, counted(dataset.episodes(index), advance))
    terminal.print(f"Wrote {steps:,} steps to {out}. {advice}")
    if not header.last_frames:
        terminal.print("The source kept no last frames, so each repeats the one before")
    return 0


def _to_minari(header: Header, out: Path, view_name: str | None) -> tuple[Writer, str]:
    """Check the options, and return the writer and advice on opening its result."""
    from playfield.replay.datasets.formats import minari

    if view_name:
        raise InputError("--view is for rllib; a Minari export has every view")
    minari.check_name(out.resolve())
    advice = f"Open it with minari.MinariDataset({str(out / 'data')!r})"
    return lambda folder, episodes: minari.write(folder, header, episodes), advice


def _to_rllib(header: Header, out: Path, view_name: str | None) -> tuple[Writer, str]:
    """Check the options, and return the writer and the spaces to give RLlib."""
    from playfield.replay.datasets.formats import rllib

    views = {view.name: view for view in header.obs.views}
    if view_name is None and len(views) > 1:
        raise InputError(f"RLlib's networks take one view; choose with --view: {', '.join(views)}")
    if view_name is not None and view_name not in views:
        raise unknown("view", view_name, views)
    view = views[view_name] if view_name else header.obs.views[0]
    bounds = "0, 1" if view.is_image and not view.floats else "-np.inf, np.inf"
    advice = (
        f"Its spaces are Box({bounds}, {rllib.shape_of(header.obs, view)}) "
        f"and Discrete({header.num_actions})"
    )
    threads = int(min(this_machine().cpus, _MOST_THREADS))
    return lambda folder, episodes: rllib.write(folder, header.obs, view, episodes, threads), advice
