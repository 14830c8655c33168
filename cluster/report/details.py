"""These tables say how the results came about: the settings, the time, the code and the runs."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from playfield.cluster.metrics.profile import Shares, describe_time
from playfield.cluster.report.content import Cell, Column, Section, Table, score_column
from playfield.cluster.report.groups import Group, variants_in
from playfield.cluster.report.runs import Run
from playfield.cluster.report.variants import differing
from playfield.replay.common.text import value_text


def details_section(groups: Sequence[Group]) -> Section:
    """Return the tables that follow the results."""
    tables = [*_settings(groups), _time(groups), _provenance(groups), _runs(groups)]
    return Section("How the runs were made", tables)


def _settings(groups: Sequence[Group]) -> Iterator[Table]:
    variants = variants_in(groups)
    names = differing(each.settings for each in variants)
    if not names:
        return
    labels = [each.label for each in variants]
    values = [[_setting(each.settings.get(name, "")) for name in names] for each in variants]
    if len(variants) >= len(names):  # a page has more room for rows than for columns
        headings, first, rest = ["Variant", *names], labels, values
    else:
        headings, first = ["Setting", *labels], names
        rest = [list(column) for column in zip(*values, strict=True)]
    rows = [[head, *cells] for head, cells in zip(first, rest, strict=True)]
    yield Table("settings", "Settings that differ", "", [*map(Column, headings)], rows)


def _setting(value: object) -> Cell:
    """A number stays one, since a CSV file would mark negative text as a formula."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number else value_text(value)  # type: ignore[return-value]


def _time(groups: Sequence[Group]) -> Table:
    rows: list[list[Cell]] = []
    for each in groups:
        shares = _mean_shares([run.time for run in each.runs if run.time])
        minutes = fmean(run.seconds for run in each.runs) / 60
        rows.append([each.env, each.label, minutes, ". ".join(describe_time(shares))])
    columns = [
        Column("Env"),
        Column("Variant"),
        Column("Minutes", "{:,.1f}".format),
        Column("Shares"),
    ]
    return Table("time-shares", "Where the time went", "These are means over seeds.", columns, rows)


def _mean_shares(runs: Sequence[Shares]) -> Shares:
    return {
        role: {part: fmean(run.get(role, {}).get(part, 0) for run in runs) for part in parts}
        for role, parts in (runs[0] if runs else {}).items()
    }


def _provenance(groups: Sequence[Group]) -> Table:
    """The runs of a grid share their command, so equal rows are given once."""
    rows: dict[tuple[Cell, ...], None] = {}
    for each in sorted(groups, key=lambda group: group.variant):
        for run in each.runs:
            for cells in _stretches(run):
                rows[each.variant.label, each.variant.settings["code"], *cells] = None
    headings = ("Variant", "Code", "Version", "Commit", "Plug-ins", "Command")
    caption = "Code is a hash of the source of Playfield and of the plug-ins, over the whole run."
    if any(not run.provenance for each in groups for run in each.runs):
        caption += " Runs of earlier releases did not record it, so theirs may differ."
    return Table("provenance", "Code and commands", caption, [*map(Column, headings)], list(rows))


def _stretches(run: Run) -> Iterator[tuple[Cell, ...]]:
    if not run.provenance:
        yield None, None, None, None
    for stretch in run.provenance:
        commit = stretch.commit and stretch.commit[:10] + (
            " (modified)" if stretch.modified else ""
        )
        plugins = ", ".join(f"{name} {plugin}" for name, plugin in stretch.plugins.items())
        yield stretch.version, commit, plugins, stretch.command


def _runs(groups: Sequence[Group]) -> Table:
    rows: list[list[Cell]] = []
    for each in groups:
        protocol = "; ".join(f"{rule} {value_text(value)}" for rule, value in each.protocol.items())
        for run in each.runs:
            score = run.score if run.finished else None
            started = str(run.provenance[0].started) if run.provenance else None
            rows.append(
                [run.place, each.env, each.label, run.config.seed, score, started, protocol]
            )
    columns = [*map(Column, ("Folder", "Env", "Variant", "Seed")), score_column("Score")]
    columns += [Column("Started"), Column("Protocol")]
    return Table("runs", "Runs", "", columns, rows)
