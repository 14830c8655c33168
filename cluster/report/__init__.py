"""A report is one HTML page that compares runs, and needs no other file."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import numpy as np

from playfield.cluster.metrics.profile import Shares, describe_time
from playfield.cluster.report.charts import chart, colour
from playfield.cluster.report.groups import Group, differing_settings, group, protocol_notices
from playfield.cluster.report.humans import normalised
from playfield.cluster.report.runs import find_runs
from playfield.cluster.report.statistics import estimate
from playfield.cluster.terminal import Terminal
from playfield.replay.common.files import check_output_file, write_atomically
from playfield.replay.common.text import score_text

MAX_VIDEO_BYTES = 50_000_000  # in one page


def report(places: Sequence[str], out: Path) -> int:
    """Write the page on the runs at these places, and return the exit code."""
    check_output_file("out", out, ".html", "an .html")
    groups = group(find_runs(places))
    write_atomically(out, _page(groups).encode())
    count = sum(len(each.runs) for each in groups)
    Terminal().print(*protocol_notices(groups), f"Wrote {out}, on {count} run(s)")
    return 0


def _page(groups: Sequence[Group]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"data": lambda data: base64.b64encode(data).decode(), "colour": colour}
    templates.globals["score_text"] = score_text
    by_env: dict[str, list[Group]] = {}
    for each in groups:
        by_env.setdefault(each.env, []).append(each)
    return templates.get_template("page.html").render(
        groups=groups,
        variants=list(dict.fromkeys(sorted(each.variant for each in groups))),
        notices=protocol_notices(groups),
        overall=list(_overall(groups)),
        envs=[(env, chart(own), [_row(each) for each in own]) for env, own in by_env.items()],
        videos=dict(_videos(groups)),
        settings=differing_settings([each.variant for each in groups]),
    )


def _row(own: Group) -> dict[str, Any]:
    runs, human = own.runs, _human_scores(own)
    return {
        "group": own,
        "score": estimate([np.array(own.scores)]) if own.scores else None,
        "human": None if human is None else estimate([human]),
        "steps": fmean(run.steps for run in runs),
        "minutes": fmean(run.seconds for run in runs) / 60,
        "time": list(describe_time(_mean_shares([run.time for run in runs if run.time]))),
    }


def _mean_shares(runs: Sequence[Shares]) -> Shares:
    return {
        role: {part: fmean(run.get(role, {}).get(part, 0) for run in runs) for part in parts}
        for role, parts in (runs[0] if runs else {}).items()
    }


def _human_scores(own: Group) -> np.ndarray | None:
    return normalised(own.game, np.array(own.scores)) if own.scores else None


def _overall(groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    """Over the Atari games that a variant played under one protocol."""
    strata: dict[Any, list[tuple[Group, np.ndarray]]] = {}
    for each in groups:
        if (human := _human_scores(each)) is not None:
            strata.setdefault((each.variant, repr(each.rules)), []).append((each, human))
    for (variant, _), played in strata.items():
        if len(played) > 1:
            yield {
                "variant": variant,
                "envs": [each.env for each, _ in played],
                "runs": sum(len(scores) for _, scores in played),
                "human": estimate([scores for _, scores in played]),
            }


def _videos(groups: Sequence[Group]) -> Iterator[tuple[Group, tuple[int, bytes | None]]]:
    """The seed of each group's median run and its video, or None where the page is full."""
    room = MAX_VIDEO_BYTES
    for each in groups:
        if filmed := sorted((r for r in each.runs if r.video_bytes), key=lambda r: r.score or 0):
            run = filmed[(len(filmed) - 1) // 2]
            fits = run.video_bytes <= room
            if fits:
                room -= run.video_bytes
            yield each, (run.config.seed, run.video() if fits else None)
