"""A table becomes booktabs LaTeX here, which pdfLaTeX compiles whatever text its cells hold."""

import math
import re
import unicodedata
from collections.abc import Sequence

from playfield.cluster.report.content import Column, Table
from playfield.cluster.report.tables import Shown, shown
from playfield.replay.common.text import printable

MAX_PAGE_LINES = 45  # a longer table breaks across pages
_LINE_CHARACTERS = 100  # in a line of small type; a wider table wraps its text
_GAP_CHARACTERS = 3  # between two columns
_SHORT_TEXT = 24  # characters that are never wrapped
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
    columns = table.columns
    cells = [[shown(*pair) for pair in zip(columns, row, strict=True)] for row in table.rows]
    shares = _wrapped_columns(columns, cells)
    alignments = "".join(
        rf"p{{{shares[n]:.2f}\linewidth}}" if n in shares else "r" if column.form else "l"
        for n, column in enumerate(columns)
    )

    def height(row: Sequence[Shown]) -> int:
        lines = (len(row[n].text) / (share * _LINE_CHARACTERS) for n, share in shares.items())
        return 1 + int(max(lines, default=0))

    def line(row: Sequence[Shown]) -> str:
        texts = (_cell(cell, columns[n], n in shares) for n, cell in enumerate(row))
        # After \raggedright, \\ would break the line inside the last cell.
        return " & ".join(texts) + (r" \tabularnewline" if shares else r" \\")

    is_long = sum(map(height, cells)) > MAX_PAGE_LINES
    kind = "longtable" if is_long else "tabular"
    lines = [
        f"% {printable(table.title)}. {printable(table.caption)}".rstrip(),
        rf"% This needs \usepackage{{{'booktabs,longtable' if is_long else 'booktabs'}}}.",
        rf"\begin{{{kind}}}{{{alignments}}}",
        r"\toprule",
        " & ".join(escaped(column.heading) for column in columns) + r" \\",
        r"\midrule" + (r"\endhead" if is_long else ""),
        *map(line, cells),
        r"\bottomrule",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def _cell(cell: Shown, column: Column, is_wrapped: bool) -> str:
    if is_wrapped:
        return r"\raggedright " + re.sub("[/@]", r"\g<0>\\allowbreak{}", escaped(cell.text))
    if not column.form:
        return escaped(cell.text)
    value, *ends = (number.replace("-", "$-$") for number in (cell.text, *(cell.interval or ())))
    return rf"{value} {{\scriptsize [{ends[0]}, {ends[1]}]}}" if ends else value


def _wrapped_columns(
    columns: Sequence[Column], cells: Sequence[Sequence[Shown]]
) -> dict[int, float]:
    """Return the share of the line for each column of long text, if the table is too wide."""
    widths = [len(column.heading) for column in columns]
    for row in cells:
        lengths = (len(cell.text + "".join(cell.interval or ())) for cell in row)
        widths = list(map(max, widths, lengths))
    spare = _LINE_CHARACTERS - sum(widths) - _GAP_CHARACTERS * len(widths)
    long = [n for n, width in enumerate(widths) if width > _SHORT_TEXT and not columns[n].form]
    if spare >= 0:
        return {}
    room = (spare + sum(widths[n] for n in long)) / _LINE_CHARACTERS
    total = sum(math.sqrt(widths[n]) for n in long)
    return {n: max(0.15, room * math.sqrt(widths[n]) / total) for n in long}
