"""A report compares runs on one HTML page, and writes its figures and tables for a paper."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from playfield.cluster.report.aggregates import atari5_section, suite_section
from playfield.cluster.report.baselines import read_baselines
from playfield.cluster.report.content import IntervalFigure, LineFigure, Section, Table
from playfield.cluster.report.details import details_section
from playfield.cluster.report.drawing import draw
from playfield.cluster.report.groups import Group, code_notices, group_runs, untrained_notices
from playfield.cluster.report.latex import latex_text
from playfield.cluster.report.output import OutputFolder
from playfield.cluster.report.page import render_page
from playfield.cluster.report.protocols import protocol_notices
from playfield.cluster.report.published import Published
from playfield.cluster.report.results import env_sections
from playfield.cluster.report.runs import find_runs
from playfield.cluster.report.suites import find_atari5_suites, find_suites, left_out
from playfield.cluster.report.tables import Record, csv_text, plotted_points, records
from playfield.cluster.terminal import Terminal
from playfield.replay.common.files import check_output_file, write_atomically

_NO_GLYPHS = "The figures' font lacks some characters; set font.family in a matplotlibrc file."


@dataclass(frozen=True)
class Report:
    """This is what `report` has written."""

    page: Path
    files: list[Path] = field(repr=False)
    tables: dict[str, list[Record]] = field(repr=False)  # the rows of each CSV file, by its stem
    notices: list[str]


def write_report(
    places: Sequence[str], page: Path, baselines_file: Path | None, terminal: Terminal
) -> Report:
    """Write the report on the runs at these places."""
    check_output_file("out", page, ".html", "an .html")
    folder = OutputFolder(page)
    folder.check()
    baselines = read_baselines(baselines_file) if baselines_file else []

    groups, repeats = group_runs(find_runs(places))
    published = Published(baselines, groups)
    notices = [*repeats, *untrained_notices(groups), *code_notices(groups)]
    notices += [*protocol_notices(groups), *published.notices()]
    sections = _sections(groups, published)
    parts = [part for section in sections for part in section.parts]
    tables = [part for part in parts if isinstance(part, Table)]
    figures = [part for part in parts if isinstance(part, LineFigure | IntervalFigure)]

    drawings = {}
    with terminal.bar("figures", len(figures)) as advance:
        for figure in figures:
            drawings[figure.name] = draw(figure)
            advance(1)
    if any(drawing.lacks_glyphs for drawing in drawings.values()):
        notices.append(_NO_GLYPHS)
    html = render_page(sections, drawings, groups, notices, folder.path.name)

    # A figure that has a table of its name shows that table's numbers.
    numbers = {figure.name: list(plotted_points(figure)) for figure in figures}
    numbers |= {table.name: records(table) for table in tables}
    files = {f"{name}.pdf": drawing.pdf for name, drawing in drawings.items()}
    files |= {f"{name}.csv": csv_text(rows).encode() for name, rows in numbers.items()}
    files |= {f"{table.name}.tex": latex_text(table).encode() for table in tables}
    written = folder.write(files)
    write_atomically(page, html.encode())

    notices += published.protocol_notices()  # the page has these beside the baselines
    count = sum(len(each.runs) for each in groups)
    terminal.print(
        *notices,
        f"Wrote {page}, on {count:,} run(s)",
        f"Wrote {len(figures)} figure(s) as PDF and {len(tables)} tables as CSV and LaTeX "
        f"in {folder.path}",
    )
    return Report(page, written, numbers, notices)


def _sections(groups: Sequence[Group], published: Published) -> list[Section]:
    """Results over several envs lead. On a single env, its curves come before the comparison."""
    overall: list[Section] = []
    single: list[Section] = []
    for index, suite in enumerate(find_atari5_suites(groups)):
        overall.append(atari5_section(suite, published, _suffix(index)))
    for index, suite in enumerate(find_suites(groups)):
        section = suite_section(suite, published, _suffix(index), left_out(suite, groups))
        (single if suite.scale == "raw" else overall).append(section)
    results, curves = env_sections(groups, published)
    sections = [*overall, results, *single, curves, published.section(), details_section(groups)]
    return [section for section in sections if section.parts]


def _suffix(index: int) -> str:
    return f"-{index + 1}" if index else ""
