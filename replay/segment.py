"""The message from an actor to a table."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Segment:
    """T consecutive rows from each of N envs.

    A row is one frame, what happened on the way to it, and the action chosen there:

    - `first`: the frame opens an episode, so no step led to it.
    - `reward`: paid on the way to the frame.
    - `terminated`: the return ends here (game over, or a lost life if that counts as an end).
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
        return len(self.columns["first"])

    def select(self, envs: np.ndarray) -> "Segment":
        """The part that came from the envs at these positions."""
        return replace(
            self,
            columns={name: column[:, envs] for name, column in self.columns.items()},
            blocks=[self.blocks[env] for env in envs],
            streams=self.streams[envs],
        )
