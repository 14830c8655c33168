"""Text on its way to a terminal or a file: no secrets, no control characters, readable scores."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError

# A password may hold an unescaped `/` or `@`. Digits and then a slash are a port.
_CREDENTIALS = re.compile(r"(?:(?<=://)|(?<=:/))[^\s/:@]*:(?!\d+/)\S*@")
_SECRET_NAME = r"[\w.-]*(?:secret|passw|pwd|token|credential|signature|key|sig(?==))[\w.-]*"
_SECRET_OPTION = re.compile(rf"(?<=[?&]){_SECRET_NAME}=[^\s&'\"]*&?", re.IGNORECASE)
_SECRET_KEYWORD = re.compile(
    rf"""(["']{_SECRET_NAME}["']\s*:\s*)(["'])(?:\\.|(?!\2)[^\\])*\2""", re.IGNORECASE
)
_URI = re.compile(r"[A-Za-z][\w+.-]{0,30}:/\S+")


def without_secrets(text: str) -> str:
    """Remove the password, and any option that is a key or a token, from each URI in the text."""

    def clean(match: re.Match[str]) -> str:
        uri, removed = _SECRET_OPTION.subn("", _CREDENTIALS.sub("", match[0]))
        return uri.rstrip("?&") if removed else uri

    return _URI.sub(clean, text)


def for_others(text: str) -> str:
    """Also hide the text of each keyword that is named like a secret, as in `{"api_key": "..."}`.
    A run must keep those of its env, but nothing that is made for sharing may show them."""
    return _SECRET_KEYWORD.sub(r"\1\2...\2", without_secrets(text))


def has_unescaped_password(uri: str) -> bool:
    """Return whether a parser would take a part of the URI's password for its host."""
    found = _CREDENTIALS.search(uri)
    if found is None:
        return False
    return re.search(r"[/?#@]", found[0].removesuffix("@")) is not None


def with_secrets_of(uri: str, place: str) -> str:
    """Give `place` the user and password of `uri`, if both are on one host."""
    found = _CREDENTIALS.search(uri)
    if found is None:
        return place
    scheme = uri[: found.start()]
    host = uri[found.end() :].partition("/")[0]
    same_host = place.startswith(f"{scheme}{host}/")
    return scheme + found[0] + place.removeprefix(scheme) if same_host else place


def storable(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings as they may be written to a file."""
    return {
        name: without_secrets(value) if isinstance(value, str) else value
        for name, value in settings.items()
    }


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings as a report or a logging service may show them."""
    return {n: for_others(v) if isinstance(v, str) else v for n, v in settings.items()}


def printable(text: str) -> str:
    """Return one line that is safe to show. A name in someone else's file may hold terminal
    escapes, so every control character is spelled out."""
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode()
        for char in without_secrets(text)
    )


def first_problem(error: "ValidationError") -> str:
    """Say which key of a stored file is wrong, and how."""
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    reason = problem["msg"].replace("Value error, ", "is wrong, since ")
    return printable(f"{key} {reason}".strip())  # a key comes from the file


def score_text(score: float) -> str:
    """Format a score with one decimal, or with three digits if it is too small for that."""
    return f"{score:.3g}" if 0 < abs(score) < 1 else f"{score:,.1f}"


def value_text(value: Any) -> str:
    """Return the value of a setting as a user would write it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
