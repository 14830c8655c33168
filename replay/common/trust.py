"""This module remembers what the user has allowed a run, a dataset or a scenario to do.

A file may come from anyone, so nothing in it can show that it is safe. The proof is kept in the
user's own home folder: an empty file for each setting that they wrote or allowed, named by a hash.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from playfield.replay.common.errors import InputError
from playfield.replay.common.text import without_secrets

_trusting = ContextVar("trusting", default=False)


@contextmanager
def trusting(given: bool = True) -> Iterator[None]:
    """Act as `--trust` does: inside, `require` allows what it is asked, and remembers that."""
    token = _trusting.set(given)
    try:
        yield
    finally:
        _trusting.reset(token)


def is_trusting() -> bool:
    """Tell whether `--trust` is in force."""
    return _trusting.get()


def allow(identity: str, settings: Mapping[str, str]) -> None:
    """Remember that the user stands behind these settings of the thing that `identity` names."""
    with suppress(OSError):  # without a home to write in, --trust is needed each time
        for name, value in settings.items():
            proof = _proof(identity, name, value)
            proof.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            proof.touch()


def is_allowed(identity: str, name: str, value: str) -> bool:
    """Tell whether the user has stood behind this setting before."""
    return os.path.exists(_proof(identity, name, value))


def require(identity: str, settings: Mapping[str, str], shown: str) -> None:
    """Refuse these settings of the file or folder `shown`, unless the user has allowed each."""
    if is_trusting():
        allow(identity, settings)
        return
    unknown = [
        f"{name} = {value!r}"
        for name, value in settings.items()
        if not is_allowed(identity, name, value)
    ]
    if unknown:
        raise InputError(
            f"{shown} has {', '.join(unknown)}, which could run code, join a host or use a path "
            "on this machine; if you trust its author, add --trust"
        )


def _proof(identity: str, name: str, value: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    facts = json.dumps([without_secrets(identity), name, without_secrets(value)])
    return Path(state, "playfield", "trusted", hashlib.sha256(facts.encode()).hexdigest())
