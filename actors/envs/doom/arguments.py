"""The engine's command line is read from a .cfg's `game_args`, and written for the engine."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from typing_extensions import override

NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WORD = re.compile(r""""([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")


class Argument(NamedTuple):
    """An argument is a `-switch`, a `+console` command or an `@` file of more, with its values."""

    name: str  # in lower case
    values: tuple[str, ...] = ()

    @override
    def __str__(self) -> str:
        words = [f'"{value}"' if " " in value else value for value in self.values]
        if self.name == "@":
            return "@" + " ".join(words)
        return " ".join([self.name, *words])


def parse(text: str) -> list[Argument]:
    """Split a command line where the engine would. Quotes keep a value with spaces whole."""
    # Words before the first switch are files, as on any Doom engine's command line.
    groups: list[list[str]] = [["-file"]]
    in_comment = False
    for word in _words(text):
        if word.startswith("@"):
            groups += [["@", word[1:]], ["-file"]]
            in_comment = False
        elif word.startswith(("+", "-")) and not NUMBER.fullmatch(word):
            groups.append([word.lower()])
            in_comment = False
        elif in_comment or word.startswith("#"):
            in_comment = True  # the engine skips such words, but obeys the next switch
        else:
            groups[-1].append(word)
    return [Argument(name, tuple(values)) for name, *values in groups if values or name != "-file"]


def _words(text: str) -> list[str]:
    words = []
    for match in _WORD.finditer(text):
        word = "".join(match.groups(""))
        is_quoted_line = word != match[0] and word.startswith(("+", "-"))
        words += _words(word) if is_quoted_line else [word]
    return words


def without_set(argument: Argument) -> Argument:
    """Return `+set NAME VALUE` as `+NAME VALUE`, and any other argument as it is."""
    if argument.name == "+set" and len(argument.values) == 2:
        variable, value = argument.values
        return Argument(f"+{variable.lower()}", (value,))
    return argument


def response_file(arguments: Iterable[Argument]) -> bytes:
    """Write the arguments for the engine to read. ViZDoom itself would cut a path at each space."""
    words = [word for argument in arguments for word in (argument.name, *argument.values)]
    escaped = [word.replace('"', '\\"') for word in words]
    return os.fsencode("".join(f'"{word}"\n' for word in escaped))
