"""The page shows every figure and table, and needs no other file."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from playfield.cluster.report.content import Section, Table
from playfield.cluster.report.drawing import Drawing
from playfield.cluster.report.groups import Group, variants_in
from playfield.cluster.report.published import CAVEAT
from playfield.cluster.report.tables import shown
from playfield.replay.common.text import printable

MAX_VIDEO_BYTES = 50_000_000  # in one page


class Video(NamedTuple):
    """This is the video of a group's median run."""

    group: Group
    seed: int
    data: bytes | None  # None where the page is full


def render_page(
    sections: Sequence[Section],
    drawings: Mapping[str, Drawing],
    groups: Sequence[Group],
    notices: Sequence[str],
    folder: str,
) -> str:
    """Return the HTML. `folder` is the name of the one that holds the PDF, CSV and LaTeX files."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    templates.filters["printable"] = printable
    templates.tests["table"] = lambda part: isinstance(part, Table)
    return templates.get_template("page.html").render(
        sections=sections,
        drawings=drawings,
        notices=notices,
        folder=folder,
        shown=shown,
        caveat=CAVEAT,
        runs=sum(len(each.runs) for each in groups),
        variants=len(variants_in(groups)),
        envs=len({each.env for each in groups}),
        has_atari=any(each.game for each in groups),
        videos=list(_videos(groups)),
    )


def _videos(groups: Sequence[Group]) -> Iterator[Video]:
    room = MAX_VIDEO_BYTES
    for each in groups:
        if filmed := sorted((r for r in each.runs if r.video_bytes), key=lambda r: r.score or 0):
            run = filmed[(len(filmed) - 1) // 2]
            fits = run.video_bytes <= room
            if fits:
                room -= run.video_bytes
            yield Video(each, run.config.seed, run.video() if fits else None)
