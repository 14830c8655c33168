"""A table becomes booktabs LaTeX here, which pdfLaTeX compiles whatever text its cells hold."""

import re
import unicodedata
from collections.abc import Sequence

from playfield.cluster.report.content import Column, Table
from playfield.cluster.report.tables import Shown, shown
from playfield.replay.common.text import printable

MAX_PAGE_ROWS = 45  # a longer table breaks across pages
_LINE_CHARACTERS = 85  # in a line of small type; a wider table wraps its text
_ESCAPES = {char: rf"\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # at the start of a row, these two would be options of the line break before
    "*": "{*}",
}
_KNOWN = "ßøØæÆœŒłŁ×±°µ\N{EN DASH}\N{EM DASH}"  # LaTeX reads these in any font encoding
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # the letters that LaTeX has a command for


def escaped(text: str) -> str:
    """Return LaTeX that prints the text. A character that it has no glyph for is spelled out."""
    latex = "".join(map(_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub("-(?=-)", "-{}", latex)  # or a flag's two hyphens would become a dash


def _character(char: str) -> str:
    if char.isascii() or char in _KNOWN:
        return _ESCAPES.get(char, char)
    parts = unicodedata.normalize("NFD", char)
    if parts[0].isascii() and parts[1:] in _ACCENTS:
        return rf"\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    if char in _GREEK:
        word = unicodedata.name(char).split()[-1]
        name = word.lower() if char.islower() else word.title()
        return rf"\ensuremath{{\{name.replace('amda', 'ambda')}}}"
    return f"U+{ord(char):04X}"


def latex_text(table: Table) -> str:
    """Return the table for `\\input`, with no float around it, so that a paper can place it."""
    cells = [[shown(*pair) for pair in zip(table.columns, row, strict=True)] for row in table.rows]
    kind = "longtable" if len(cells) > MAX_PAGE_ROWS else "tabular"
    packages = "booktabs,longtable" if kind == "longtable" else "booktabs"
    lines = [
        f"% {printable(table.title)}. {printable(table.caption)}".rstrip(),
        rf"% This needs \usepackage{{{packages}}}.",
        rf"\begin{{{kind}}}{{{_alignments(table.columns, cells)}}}",
        r"\toprule",
        " & ".join(escaped(column.heading) for column in table.columns) + r" \\",
        r"\midrule" + (r"\endhead" if kind == "longtable" else ""),
        *(" & ".join(map(_cell, table.columns, row)) + r" \\" for row in cells),
        r"\bottomrule",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def _cell(column: Column, cell: Shown) -> str:
    if not column.form or not cell.text:
        return escaped(cell.text)
    value, *ends = (number.replace("-", "$-$") for number in (cell.text, *(cell.interval or ())))
    return rf"{value} {{\scriptsize [{ends[0]}, {ends[1]}]}}" if ends else value


def _alignments(columns: Sequence[Column], cells: Sequence[Sequence[Shown]]) -> str:
    """Numbers go to the right. Long text shares the room that the other columns leave."""
    widths = [
        max(
            len(column.heading),
            *(len(row[n].text + "".join(row[n].interval or ())) for row in cells),
        )
        for n, column in enumerate(columns)
    ]
    is_wide = sum(widths) + 3 * len(widths) > _LINE_CHARACTERS
    wrapped = [
        n for n, width in enumerate(widths) if is_wide and width > 40 and not columns[n].form
    ]
    taken = sum(width for n, width in enumerate(widths) if n not in wrapped) + 3 * len(widths)
    share = max(0.15, (1 - taken / _LINE_CHARACTERS) / max(len(wrapped), 1))
    return "".join(
        rf"p{{{share:.2f}\linewidth}}" if n in wrapped else "r" if column.form else "l"
        for n, column in enumerate(columns)
    )
