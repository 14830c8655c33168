"""Each field of a config becomes a flag here, with its help, its choices and its value."""

import argparse
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from typing_extensions import override

from playfield.actors.settings import Mark
from playfield.cluster.program import program
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError, unknown
from playfield.replay.common.text import without_secrets

TRUST, TRACEBACK = "--trust", "--traceback"  # `main` acts on both, for the whole command
_MOST_VALUES_SHOWN = 5


class _Values(argparse.Action):
    """Takes one value, or a list of several. A switch that is given none is turned on."""

    @override
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        values = values or [True]
        setattr(namespace, self.dest, values if len(values) > 1 else values[0])


class _Formatter(argparse.HelpFormatter):
    """Wraps each line of a description by itself, and leaves indented examples whole."""

    @override
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        def fill(line: str) -> str:
            if line.startswith(" "):
                return indent + line
            return textwrap.fill(
                line, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
            )

        return "\n".join(map(fill, text.splitlines()))

    @override
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)

    @override
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        """The help says once that settings take lists, and not at every flag."""
        if isinstance(action, _Values):
            return f"[{action.metavar}]" if action.nargs == "*" else str(action.metavar)
        return super()._format_args(action, default_metavar)


class Parser(argparse.ArgumentParser):
    """The parser reads one command's flags. A setting's value stays text until its field reads
    it."""

    def __init__(
        self, command: str, description: str = "", examples: Sequence[str] = (), notes: str = ""
    ) -> None:
        name = " ".join(program())
        shown = [f"  {name} {example}" for example in examples]
        epilog = "\n".join(["examples:", *shown, "", notes]) if shown else notes
        super().__init__(
            f"{name} {command}".strip(),
            description=description,
            epilog=epilog.replace("%", "%%"),
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        self.add_argument(TRACEBACK, action="store_true", help="Show where an error came from.")
        self._sections: dict[type, Any] = {}

    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def read(self, argv: list[str]) -> dict[str, Any]:
        """Return the arguments by name. Of the settings, only those that were given are there."""
        known, rest = self.parse_known_args(argv)
        if rest and rest[0].startswith("-"):
            raise unknown(
                "flag", rest[0].partition("=")[0], self._option_string_actions, lists=False
            )
        if rest:
            raise InputError(f"unexpected argument {rest[0]!r}")
        return {
            name: value for name, value in vars(known).items() if name not in ("trust", "traceback")
        }

    def add_trust(self) -> None:
        """Add the flag of a command that may open someone else's files."""
        self.add_argument(
            TRUST,
            action="store_true",
            help="Let a run, dataset or .cfg that is not your own run the code, join the host and "
            "use the paths that it names. It is needed once for each.",
        )

    def add_settings(
        self,
        kind: type[Config],
        names: Iterable[str],
        values: Mapping[str, Any] | None = None,
        choices: Mapping[str, Iterable[str]] | None = None,
        takes_lists: bool = False,
    ) -> None:
        """Add a flag for each of these settings that has none yet, grouped by section. The help
        shows any `values`, and the `choices` that the field's type cannot know."""
        taken = {action.dest for action in self._actions}
        for name in names:
            if name in taken or name in kind.marked(Mark.INTERNAL):
                continue
            field = kind.model_fields[name]
            text = field.description or ""
            if values and name in values:
                text += f" [{_shown(kind, name, values[name])}]"
            flag = name.replace("_", "-")
            section = self._section_of(kind, name)
            options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            text = text.replace("%", "%%")
            if field.annotation in (bool, bool | None):
                switch = self._switch_options(takes_lists)
                section.add_argument(f"--{flag}", help=text, **switch, **options)
                section.add_argument(
                    f"--no-{flag}", action="store_false", help=argparse.SUPPRESS, **options
                )
                continue
            if takes_lists:
                options |= {"action": _Values, "nargs": "+"}
            listed = [*(choices or {}).get(name, ()), *_choices_of(kind, name)]
            metavar = f"{{{','.join(listed)}}}" if listed else _placeholder(kind, name)
            section.add_argument(f"--{flag}", metavar=metavar, help=text, **options)

    def _switch_options(self, takes_lists: bool) -> dict[str, Any]:
        """`--flag false` works too, except where the word after it could be RUN."""
        if self._get_positional_actions():
            return {"action": "store_true"}
        if takes_lists:
            return {"action": _Values, "nargs": "*", "metavar": "BOOL"}
        return {"nargs": "?", "const": True, "metavar": "BOOL"}

    def _section_of(self, kind: type[Config], name: str) -> Any:
        """A setting stays in the section that first declared it."""
        owner = next(c for c in reversed(kind.mro()) if name in vars(c).get("__annotations__", ()))
        if owner not in self._sections:
            title = (owner.__doc__ or "The algorithm's own settings").strip().partition("\n")[0]
            self._sections[owner] = self.add_argument_group(title.removesuffix("."))
        return self._sections[owner]


def _shown(kind: type[Config], name: str, given: Any) -> str:
    """Return a setting's value for the help, or the first few of a list."""
    values = given if isinstance(given, list) else [given]
    texts = list(dict.fromkeys(kind.shown(name, value) for value in values))
    shown = without_secrets(" ".join(texts[:_MOST_VALUES_SHOWN]))
    more = len(texts) - _MOST_VALUES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown


def _choices_of(kind: type[Config], name: str) -> list[str]:
    field = kind.model_fields[name]
    if get_origin(field.annotation) is Literal:
        return [str(choice) for choice in get_args(field.annotation)]
    return [str(example) for example in field.examples or ()]


def _placeholder(kind: type[Config], name: str) -> str:
    if name in kind.marked(Mark.PATH):
        return "DIR"
    if name in kind.marked(Mark.PLUGIN):
        return "module:Class"
    annotation = kind.model_fields[name].annotation
    if str in (annotation, *get_args(annotation)):
        return {"env": "ID", "env_kwargs": "JSON"}.get(name, "TEXT")
    return "X" if float in (annotation, *get_args(annotation)) else "N"
