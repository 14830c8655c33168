"""The `inspect` command, which shows what a dataset holds."""

import io
import json
import math
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from playfield.cluster.terminal import Terminal
from playfield.replay.common.files import check_output_file, write_atomically
from playfield.replay.common.stores import local_path
from playfield.replay.common.text import without_secrets
from playfield.replay.datasets.dataset import DatasetFolder

_BINS = 12
_BAR_WIDTH = 40


def describe(path: Path) -> dict[str, Any]:
    """Return the facts that `inspect --json` prints, from the header and the footers."""
    dataset = DatasetFolder(path)
    index = dataset.index()
    listed = [entry for part in index.values() for entry in part]
    finished = [entry for entry in listed if not entry.unfinished]
    unfinished = [entry for entry in listed if entry.unfinished]
    return {
        "episodes": len(finished),
        "steps": sum(entry.steps for entry in listed),
        "unfinished": len(unfinished),
        "unfinished_steps": sum(entry.steps for entry in unfinished),
        "truncated": sum(not entry.terminated for entry in finished),
        "bytes": sum(part.stat().st_size for part in index),
        "returns": [entry.total_reward for entry in finished],
        "scores": [entry.score for entry in finished],
        "lengths": [entry.steps for entry in finished],
    } | dataset.header.model_dump(mode="json")


def summary_line(place: str, facts: dict[str, Any] | None = None) -> str:
    """Return a line about the dataset at `place`, which is read unless its `facts` are given."""
    facts = facts or describe(local_path(place))
    unfinished = f" and {facts['unfinished']:,} unfinished" if facts["unfinished"] else ""
    line = f"{place}: {facts['episodes']:,} episodes{unfinished}, {facts['steps']:,} steps"
    if returns := facts["returns"]:
        size = facts["bytes"] / facts["steps"]
        line += f", mean return {fmean(returns):.4g}, {size:,.0f} bytes a step"
    return line


def inspect(place: str, as_json: bool, plot: Path | None) -> int:
    """Verify a dataset, print what it holds, and return the exit code."""
    check_output_file("plot", plot, ".png", "a .png")
    path = local_path(place)
    DatasetFolder(path).verify()
    facts = describe(path)
    if plot:
        title = Path(without_secrets(place)).resolve().name
        write_atomically(plot, _plot(facts["returns"], title))
    if as_json:
        print(json.dumps(facts))
    else:
        Terminal().print(summary_line(place, facts), *_details(facts))
    return 0


def _details(facts: dict[str, Any]) -> list[str]:
    views = ", ".join(f"{view['name']} {tuple(view['shape'])}" for view in facts["obs"]["views"])
    protocol = ", ".join(f"{name} {value}" for name, value in facts["protocol"].items())
    lines = [
        f"Source: {facts['source']}",
        f"Protocol: {protocol or 'unknown'}",
        f"Views: {views}; {facts['num_actions']} actions",
        f"Rewards are {'clipped' if facts['clipped_rewards'] else 'raw'}; last frames are "
        f"{'kept' if facts['last_frames'] else 'missing'}; {facts['truncated']:,} truncated",
    ]
    if returns := facts["returns"]:
        if "score" in facts["protocol"]:
            lines.append(f"The game's own score has a mean of {fmean(facts['scores']):.4g}")
        low, high = min(returns), max(returns)
        lines.append(f"Returns: lowest {low:g}, median {median(returns):g}, highest {high:g}")
        lines += _histogram(returns)
    return lines


def _histogram(returns: list[float]) -> list[str]:
    counts, edges = np.histogram(returns, min(_BINS, len(set(returns))))
    lines = []
    for count, start, end in zip(counts, edges[:-1], edges[1:], strict=True):
        bar = "#" * math.ceil(count * _BAR_WIDTH / counts.max())
        lines.append(f"{start:>10.4g} to {end:<10.4g}{count:>8,} {bar}")
    return lines


def _plot(returns: list[float], title: str) -> bytes:
    """Return a PNG of the returns in order, beside their histogram."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    in_order, histogram = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    in_order.plot(returns, ".")
    in_order.set(xlabel="episode, in the order written", ylabel="return")
    in_order.set_title(title, parse_math=False)
    in_order.grid(alpha=0.3)
    histogram.hist(returns, 2 * _BINS, orientation="horizontal")
    histogram.set(xlabel="episodes")
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120)
    return png.getvalue()
