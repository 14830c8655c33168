"""A rollout is what an actor played, and a segment is the compressed form that a replay gets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from playfield.replay.frames import compress


@dataclass(frozen=True)
class Segment:
    """A segment is T consecutive rows from each of N envs.

    A row is one frame, what happened on the way to it, and the action chosen there:

    - `first`: the frame opens an episode, so no step led to it.
    - `reward`: paid on the way to the frame.
    - `terminated`: the return ends here (the episode is over, or a life is lost and that counts).
    - `last`: the true last frame of an episode; its action is ignored. Without `terminated`,
      the episode was truncated.
    - `action`, and any extras of the policy.

    An episode of S steps is therefore S + 1 rows, and no frame is sent twice.
    """

    columns: dict[str, np.ndarray]  # each (T, N)
    blocks: list[list[bytes]]  # for each env, its compressed frames
    streams: np.ndarray  # (N,) numbers of the envs, unique in the run
    incarnation: int  # of the actor
    start: int  # rows that this incarnation sent for each env before these
    weights_version: int

    @property
    def length(self) -> int:
        """Return T, the rows from each env."""
        return len(self.columns["first"])

    def select(self, envs: np.ndarray) -> "Segment":
        """Return the part that came from the envs at these positions."""
        return replace(
            self,
            columns={name: column[:, envs] for name, column in self.columns.items()},
            blocks=[self.blocks[env] for env in envs],
            streams=self.streams[envs],
        )


@dataclass(frozen=True)
class Rollout:
    """A rollout is T rows from each of N envs, and the row that they lead to. It never leaves its
    actor: the table's writer compresses and sends as much of it as that table needs."""

    frames: np.ndarray  # (N, stack + T, bytes): the first row's whole stack, then a frame a row
    outcomes: dict[str, np.ndarray]  # each (T + 1, N): `first`, `reward` and `terminated`
    choices: dict[str, np.ndarray]  # each (T, N): `action`, and the policy's extras
    ended: np.ndarray  # (T + 1, N): the episode is over. One that was lost never is
    streams: np.ndarray
    incarnation: int
    start: int
    weights_version: int
    sequence: int  # its place in the order in which the driver asked for rollouts

    @property
    def length(self) -> int:
        """Return T, the rows from each env."""
        return len(self.choices["action"])

    def split(self, parts: int) -> "Iterator[Rollout]":
        """Split the envs into this many equal shares."""
        size = len(self.streams) // parts
        for part in range(parts):
            own = slice(part * size, (part + 1) * size)
            yield replace(
                self,
                frames=self.frames[own],
                outcomes={name: column[:, own] for name, column in self.outcomes.items()},
                choices={name: column[:, own] for name, column in self.choices.items()},
                ended=self.ended[:, own],
                streams=self.streams[own],
            )

    def segment(self) -> Segment:
        """Return the T rows alone, for a table that links them to their neighbours itself."""
        columns = self.choices | {name: column[:-1] for name, column in self.outcomes.items()}
        columns["last"] = self.outcomes["first"][1:]
        blocks = [compress(stream[-self.length - 1 : -1]) for stream in self.frames]
        return Segment(
            columns, blocks, self.streams, self.incarnation, self.start, self.weights_version
        )
