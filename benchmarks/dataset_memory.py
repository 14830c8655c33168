"""Measure the peak memory of reading a dataset and ten times as much, and of an import.

The larger dataset is ten links to each file. The import's source is a buffer of DQN Replay's full
size, filled with the dataset's episodes over and over. It takes a few minutes.
"""

import argparse
import gzip
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from playfield.benchmarks.common import machine, verdict
from playfield.cluster.datasets.imports import import_data
from playfield.replay.datasets.dataset import HEADER, DatasetFolder, Selection
from playfield.replay.datasets.tables.window_table import WindowTable
from playfield.replay.table import ReaderContext

BUFFER_ROWS = 1_000_000


def read_an_epoch(path: Path) -> None:
    """Read and decode one epoch of windows, and print the speed."""
    dataset = DatasetFolder(path)
    steps = sum(each.entry.steps for each in dataset.split(Selection())[0])
    table = WindowTable(Selection(), batch_size=32, window_steps=20, stacked=False)
    obs = dataset.header.obs
    started = time.perf_counter()
    reader = table.reader(ReaderContext(obs, 0, dataset=path))
    for batch in reader.take(steps // (table.batch_size * table.window_steps)):
        batch.decode(obs)
    print(f"Read {steps:,} steps, {steps / (time.perf_counter() - started):,.0f} a second")


def _measured(job: Callable[..., object], *args: Any) -> float:
    job(*args)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def peak_megabytes(job: Callable[..., object], *args: Any) -> float:
    """Run a job in a new process, and return that process's peak resident memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, job, *args).result()


def write_buffer(dataset: DatasetFolder, folder: Path, rows: int = BUFFER_ROWS) -> None:
    """Write one buffer in DQN Replay's format, filled with the dataset's episodes."""

    def create(name: str) -> Any:
        return gzip.open(folder / f"{name}_ckpt.0.gz", "wb", compresslevel=1)

    folder.mkdir(parents=True)
    action = np.zeros(rows, np.int32)
    reward = np.zeros(rows, np.float32)
    terminal = np.zeros(rows, np.uint8)
    index = dataset.index()
    row = 0
    with create("$store$_observation") as file:
        layout = {"descr": "|u1", "fortran_order": False, "shape": (rows, 84, 84)}
        np.lib.format.write_array_header_1_0(file, layout)
        for episode in chain.from_iterable(dataset.episodes(index) for _ in range(rows)):
            own = slice(row + 3, row + 3 + len(episode.actions))  # after three blank rows
            if own.stop > rows:
                break
            file.write(bytes(3 * 84 * 84))
            file.write(np.concatenate(list(episode.all_frames()))[:-1])
            action[own] = episode.actions
            reward[own] = episode.rewards
            terminal[own.stop - 1] = 1
            row = own.stop
        file.write(bytes((rows - row) * 84 * 84))
    columns: dict[str, np.ndarray] = {"action": action, "reward": reward, "terminal": terminal}
    arrays = {f"$store$_{name}": each for name, each in columns.items()}
    for name, array in (arrays | {"add_count": np.array(row)}).items():
        with create(name) as file:
            np.save(file, array)


def main() -> int:
    """Print the peaks, and return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="of Pong, as benchmarks.dt_scores records")
    dataset = DatasetFolder(parser.parse_args().dataset.resolve())
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "large" / "episodes").mkdir(parents=True)
        shutil.copy(dataset.path / HEADER, folder / "large")
        for part in dataset.parts():
            for copy in range(10):
                (folder / "large" / "episodes" / f"{copy}-{part.name}").symlink_to(part)
        small, large = (peak_megabytes(read_an_epoch, p) for p in (dataset.path, folder / "large"))
        growth = f"The reader takes {small:,.0f} and {large:,.0f} MB; growth (%)"
        level = verdict(growth, 100 * (large / small - 1), 10, at_most=True)
        write_buffer(dataset, folder / "Pong" / "1" / "replay_logs")
        peak = peak_megabytes(import_data, "dqn-replay", folder / "Pong", f"{folder}/out", {})
        met = [level, verdict("The import takes (MB)", peak, 1000, at_most=True)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
