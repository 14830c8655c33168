"""Every section of a run's settings is built from these parts."""

from enum import Enum
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from playfield.replay.common.plugins.snapshot import CODE_PATTERN
from playfield.replay.common.text import value_text


class Mark(Enum):
    """A field's annotation says with these how the runtime treats it: `Annotated[int, Mark.X]`."""

    RESUMABLE = "`resume` may change it"
    PLACEMENT = "it says where and on what the run trains, and not what it learns"
    PLAY = "`eval`, `record` and `load` may change it"
    FITTED = "its `auto` was settled from the dataset when the run began"
    BUDGET = "when it is given, it replaces the preset's budget"
    SPLIT = "each of several learners takes an equal part of it"
    INHERITED = "the weights depend on it, so a run that fine-tunes keeps its parent's"
    PLUGIN = "it may name a plug-in, as module:Name"
    PATH = "it names a folder or a URI"
    WORD = "it is one of our own words, so its letter case does not matter"
    ADDED = "it came after a release, whose runs keep its default whatever their preset now says"
    INTERNAL = "the run records it, and it is no flag"


def _read_count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return float(value) if isinstance(value, str) and "e" in value.lower() else value


Count = Annotated[int, BeforeValidator(_read_count)]  # an integer, also when written as 1e6


class Settings(BaseModel):
    """This is the base of every section of settings. Each field is a flag, and its docstring is
    that flag's help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def marked(cls, mark: Mark) -> tuple[str, ...]:
        """Return the fields that have this mark, here or where a base class declares them."""
        return _marked(cls, mark)

    @classmethod
    def added_defaults(cls) -> dict[str, Any]:
        """Return the values under which a run behaves as it did before these settings existed."""
        return {name: cls.model_fields[name].default for name in cls.marked(Mark.ADDED)}

    @classmethod
    def shown(cls, name: str, value: Any) -> str:
        """Return a value of this field as one would type it."""
        is_automatic = value is None and "auto" in (cls.model_fields[name].description or "")
        return "auto" if is_automatic else value_text(value)


@cache
def _marked(kind: type[Settings], mark: Mark) -> tuple[str, ...]:
    bases = [base.model_fields for base in kind.mro() if issubclass(base, Settings)]
    return tuple(
        name
        for name in kind.model_fields
        if any(name in fields and mark in fields[name].metadata for fields in bases)
    )


class PluginSettings(Settings):
    """In this section, a setting may name a plug-in."""

    code: Annotated[str | None, Mark.INTERNAL, Mark.ADDED] = Field(
        default=None, pattern=f"^{CODE_PATTERN}$"
    )
    """The hash of the plug-ins' source, of which the run keeps a copy."""
