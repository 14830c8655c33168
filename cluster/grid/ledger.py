"""The ledger, `grid.json`, says which settings each run folder of a grid holds. A later command is
checked against it, and finds its runs by it."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import BaseModel

from playfield.actors.settings import Mark
from playfield.cluster.grid.axes import Combination
from playfield.cluster.run.folder import name_for
from playfield.learners.core.config.build import FORMER_DEFAULTS
from playfield.learners.core.config.composed import Config
from playfield.replay.common.text import storable, without_secrets

if TYPE_CHECKING:
    from playfield.cluster.grid.variants import Variant

Item = TypeVar("Item")
# A file's name has at most 255 bytes, and needs room for a seed and a suffix.
_MAX_STEM_BYTES, _MAX_VALUE_CHARS = 170, 40


class Entry(BaseModel):
    """An entry describes the runs of one variant, which differ only in their seeds."""

    stem: str | None = None  # of their folders' names; none in a release that had no axes
    settings: dict[str, Any]  # as they were asked for
    in_force: dict[str, Any] = {}  # where that is different

    @property
    def is_from_first_release(self) -> bool:
        """Tell whether release 0.1.0 wrote it."""
        return "image_bytes" not in self.settings

    def agrees_on(self, name: str, asked: Combination) -> bool:
        """Tell whether a setting was asked for as it is now. One that came after the entry must be
        left as it is, and its preset must not have begun to use it."""
        value = storable({name: getattr(asked.config, name)})[name]
        if name not in self.settings:
            default = type(asked.config).model_fields[name].default
            is_left = name not in asked.settings and name not in asked.config.marked(Mark.ADDED)
            return is_left or value == default
        saved = self.settings[name]
        was_automatic = self.is_from_first_release and saved == FORMER_DEFAULTS.get(name)
        return bool(saved == value or (value is None and was_automatic))

    def describes(self, variant: "Variant", axes: Collection[str]) -> bool:
        """Tell whether this is the variant's entry, in a grid whose other settings agree."""
        now = variant.in_force
        then = self.settings | self.in_force
        return then.get("env", now["env"]) == now["env"] and all(
            self.agrees_on(name, variant.asked) or (name in then and then[name] == now[name])
            for name in axes
            if name in now and name not in variant.unused
        )


class Ledger(BaseModel):
    """The ledger lists the variants of a grid, and the settings that have had several values."""

    axes: list[str] = []
    entries: list[Entry] = []

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        """Read the file. Raise ValueError or TypeError if it is broken."""
        stored = dict(json.loads(data))
        if "algo" in stored:  # up to release 0.3.0 it held only the settings that all runs share
            return cls(entries=[Entry(settings=stored)])
        ledger = cls.model_validate(stored)
        if not ledger.entries:
            raise ValueError("it describes no runs")
        for entry in ledger.entries:
            entry.settings = dict(stored.get("shared", {})) | entry.settings
            if not re.fullmatch(r"\w[\w.=-]*", entry.stem or "any"):
                raise ValueError(f"{entry.stem!r} cannot begin the name of a run's folder")
        return ledger

    def to_json(self) -> bytes:
        """Return the file, which has what all entries share only once."""
        shared = {
            name: value
            for name, value in self.entries[0].settings.items()
            if all(name in e.settings and e.settings[name] == value for e in self.entries)
        }
        entries = [entry.model_dump(exclude={"settings": set(shared)}) for entry in self.entries]
        stored = {"axes": self.axes, "shared": shared, "entries": entries}
        return json.dumps(stored, indent=1).encode()

    def preset_of(self, algo: str) -> str | None:
        """Return the preset that an algorithm's first runs had, if it has had any."""
        own = (entry.settings for entry in self.entries if entry.settings.get("algo") == algo)
        return next(own, {}).get("preset")

    def conflict(self, pinned: Sequence[Combination], axes: Collection[str]) -> str | None:
        """Say why these combinations do not belong in the grid, if they do not. Only an axis, now
        or earlier, may have new values."""
        free = {*self.axes, *axes}
        # The other settings' defaults depend on these two, so like is compared with like.
        kinds = [name for name in ("algo", "preset") if name in free]
        fixed = {name for each in pinned for name in shared_settings(each.config)} - free
        entries = _distinct(self.entries, lambda entry: entry.settings, [*kinds, *fixed])
        problems = defaultdict(list)
        for each in _distinct(pinned, lambda each: dict(each.config), [*kinds, *fixed]):
            kind = tuple(getattr(each.config, name) for name in kinds)
            for entry in entries:
                if all(entry.agrees_on(name, each) for name in kinds):
                    problems[kind].append(_difference(entry, each, free))
        # One pair that agrees is enough: `steps`, for one, follows from an axis of `minutes`.
        refusals = (found[0] for found in problems.values() if all(found))
        return next(refusals, None) or self._edited_plugins(pinned)

    def _edited_plugins(self, pinned: Sequence[Combination]) -> str | None:
        plugins = {name for each in pinned for name in each.config.marked(Mark.PLUGIN)}
        entries = _distinct(self.entries, lambda entry: entry.settings, [*plugins, "code"])
        for each in _distinct(pinned, lambda each: dict(each.config), [*plugins]):
            own = each.config.marked(Mark.PLUGIN)
            for entry in entries:
                has_same_plugins = all(entry.agrees_on(name, each) for name in own)
                if has_same_plugins and not entry.agrees_on("code", each):
                    return "the plug-ins' files have changed since it began"
        return None

    def enter(self, variants: Sequence["Variant"], axes: Collection[str]) -> dict["Variant", str]:
        """Add the variants that are new, and return the stem of each one's folders."""
        self.axes = list(dict.fromkeys([*self.axes, *axes]))
        earlier = sorted(self.entries, key=lambda entry: entry.stem is None)
        taken = {entry.stem.casefold() for entry in earlier if entry.stem}
        stems = {}
        for variant in variants:
            found = next((entry for entry in earlier if entry.describes(variant, self.axes)), None)
            if found and found.stem:
                stems[variant] = found.stem
                earlier.remove(found)
                continue
            stem = _stem(variant, [] if found else self.axes, taken)
            taken.add(stem.casefold())  # some disks ignore the case
            stems[variant] = stem
            asked = storable(variant.asked.config.model_dump(exclude={"seed", "automatic"}))
            changed = {name: v for name, v in variant.in_force.items() if asked[name] != v}
            self.entries.append(Entry(stem=stem, settings=asked, in_force=changed))
        return stems


def digest(value: Any) -> str:
    """Return a few characters that tell this value from others."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def shared_settings(config: Config) -> Mapping[str, Any]:
    """Return the settings that stay as they are in a grid, unless they are axes."""
    own = {"env", "seed", "automatic", "wandb", *config.marked(Mark.PLACEMENT)}
    return storable(config.model_dump(exclude=own))


def _distinct(
    items: Sequence[Item], settings_of: Callable[[Item], Mapping[str, Any]], names: Sequence[str]
) -> list[Item]:
    """Keep one of the items that agree on these settings, so that few pairs are left to compare."""
    return list({repr([*map(settings_of(item).get, names)]): item for item in items}.values())


def _difference(entry: Entry, asked: Combination, free: Collection[str]) -> str | None:
    for name, value in shared_settings(asked.config).items():
        if name not in free and name != "code" and not entry.agrees_on(name, asked):
            saved = asked.config.added_defaults() | entry.settings
            return f"{name} = {value!r}, but the grid has {saved.get(name)!r}"
    return None


def _stem(variant: "Variant", axes: Sequence[str], taken: Collection[str]) -> str:
    """Name a variant after its env, and its value on each axis that matters to it."""
    config = variant.asked.config
    used = [name for name in axes if name in variant.in_force and name not in variant.unused]
    texts = {name: config.shown(name, getattr(config, name)) for name in used}
    parts = [f"{name}={_value_in_name(text)}" for name, text in texts.items()]
    stem = "-".join([name_for(variant.in_force["env"]), *parts])
    if len(stem.encode()) <= _MAX_STEM_BYTES and stem.casefold() not in taken:
        return stem
    short = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return f"{short}-{digest(variant.in_force)}"


def _value_in_name(text: str) -> str:
    """Of a long path, the end tells most."""
    text = without_secrets(text).removeprefix(os.getcwd() + os.sep)
    words = re.findall(r"[\w.-]+", text)
    return "-".join(words)[-_MAX_VALUE_CHARS:]
