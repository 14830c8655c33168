"""Finding out whether a part of a dataset is as it was written."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from playfield.replay.datasets import checksum
from playfield.replay.datasets.parts import SCHEMA, Contents, Entry, read_footer, reading

_ROUNDING = 1e-6  # of a sum of rewards, which a source may have made in float32


def verify_part(path: Path, scores_are_returns: bool) -> Contents:
    """Return what the part holds, or raise an InputError if it is damaged.

    A part of release 0.1.0 has no checksum of the whole. All its pages are decoded, which checks
    theirs, and its footer is compared with its rows.
    """
    footer = read_footer(path)
    with reading(path):
        if footer.contents is not None:
            checksum.check_body(path, footer.stored)
            return footer.contents
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            if not file.schema_arrow.equals(SCHEMA):
                raise ValueError("its columns are not those of a part")
            names = [name for name in SCHEMA.names if name != "frame"]
            table = file.read(names, use_threads=False)
            sizes = np.concatenate([np.zeros(0, int), *_frame_sizes(file)])
        return _compare(footer.entries, table, sizes, scores_are_returns)


def _frame_sizes(file: pq.ParquetFile) -> Iterator[np.ndarray]:
    """Yield the bytes in each row's frame, which are 0 where it has none."""
    for group in range(file.num_row_groups):
        for frames in file.read_row_group(group, ["frame"], use_threads=False)["frame"].chunks:
            yield np.diff(np.frombuffer(frames.buffers()[1], np.int32, len(frames) + 1))


def _compare(
    entries: list[Entry], table: pa.Table, sizes: np.ndarray, scores_are_returns: bool
) -> Contents:
    """Return what the rows hold, or raise ValueError if the footer's entries say otherwise."""
    if not len(table) == len(sizes) == sum(entry.steps + 1 for entry in entries):
        raise ValueError("its rows are not as many as its footer says")
    columns = {name: table[name].to_numpy() for name in table.column_names}
    contents = Contents()
    start = 0
    for number, entry in enumerate(entries):
        end = start + entry.steps
        steps = {name: column[start:end] for name, column in columns.items()}
        # Only imports name their episodes, and they may bring the scores of their source.
        own_score = not scores_are_returns or entry.name is not None
        if not _agrees(entry, number, steps, own_score):
            raise ValueError(f"its footer does not match the rows of episode {number}")
        has_last_frame = bool(sizes[end])
        frames_end = end + 1 if has_last_frame else end
        contents.frame_sizes.update(np.unique(sizes[start:frames_end]).tolist())
        contents.note(steps["action"], has_last_frame)
        start = end + 1
    return contents


def _agrees(entry: Entry, number: int, steps: dict[str, np.ndarray], own_score: bool) -> bool:
    rewards = steps["reward"]
    last = np.arange(entry.steps) == entry.steps - 1
    sums = [entry.total_reward] if own_score else [entry.total_reward, entry.score]
    slack = _ROUNDING * np.abs(rewards).sum()
    return bool(
        (steps["episode"] == number).all()
        and (steps["action"] >= 0).all()
        and all(abs(total - rewards.sum()) <= slack for total in sums)
        and np.array_equal(steps["terminated"], last & entry.terminated)
        and np.array_equal(steps["truncated"], last & (not entry.terminated))
    )
