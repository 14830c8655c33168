"""Numbers as spreadsheets write them in different countries."""

import math
import re

_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"


def _pattern(decimal_mark: str, grouping_mark: str) -> re.Pattern[str]:
    """Return a pattern for numbers that are written with these marks."""
    between = f"[{grouping_mark}{_SPACES}{_APOSTROPHES}]"
    grouped = rf"[1-9]\d{{0,2}}(?:{between}\d{{2,3}})*{between}\d{{3}}"  # India groups by two
    return re.compile(
        rf"(?P<sign>[-+]?)(?=[{decimal_mark}]?\d)(?P<whole>\d*|{grouped})"
        rf"(?:[{decimal_mark}](?P<fraction>\d*))?(?P<exponent>e[-+]?\d+)?"
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def readings(text: str) -> dict[str, float]:
    """Return the value of lower-case `text` under each decimal mark with which it is a number.

    "1,5" has one reading, "1,500" has two that differ, and "15" has two that agree.
    """
    values = {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text.replace("\N{MINUS SIGN}", "-")):
            parts = match.groupdict("")
            whole = re.sub(r"\D", "", parts["whole"])
            value = float(f"{parts['sign']}{whole}.{parts['fraction']}{parts['exponent']}")
            if math.isfinite(value):
                values[mark] = value
    return values
