"""One DT-RWKV update: the cross-entropy of each window's actions.

In fine-tuning, the agent imitates those of its own that did better than usual (Oh et al. 2018).
Imitating all would teach it nothing new. Pushing down the worse ones is unstable, since a game
is thousands of steps old by the time that it ends.
"""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.kernels.native import kernel_for
from playfield.learners.core.device import Device, seeded
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.core.weights import to_arrays, to_tensors
from playfield.learners.dt_rwkv.config import DecisionConfig
from playfield.learners.dt_rwkv.network import DecisionNetwork

_CPU_STEPS = 1024  # a CPU takes a batch in pieces of this many: the reference's would need 13 GB
_OWN_WEIGHT, _MOST_ADVANTAGE = 2, 3  # which make the mean weight of its own steps nearly 1


class DecisionLearner:
    def __init__(self, config: DecisionConfig, spec: EnvSpec, compute: Device, seed: int) -> None:
        self._config, self._compute, self._stack = config, compute, spec.obs.stack
        with seeded(seed):
            self.network = DecisionNetwork(config, spec).to(compute.device)
        self._optimizer = Optimizer(self.network, config, compute)
        self._dropout = compute.generator(seed)
        self._updates = 0
        kernel_for(self.network.position.device)  # built now, and not on the run's clock

    def update(self, batch: dict[str, Tensor], progress: float) -> tuple[dict[str, Tensor], None]:
        config, parallel = self._config, self._compute.parallel
        if self._updates == 0:
            self.network.encoder.calibrate(self._obs(batch)[batch["mask"].flatten()], parallel)
        self._updates += 1
        achieved = batch["returns"] if config.offline else batch["returns"] * ~batch["own"]
        seen = torch.cat([achieved.flatten(), self.network.return_range])
        low, high = parallel.least(torch.stack([seen.min(), -seen.max()]))
        self.network.return_range.copy_(torch.stack([low, -high]))
        steps, totals = parallel.share_of(batch["mask"].sum()), []

        def loss_of(piece: dict[str, Tensor]) -> Tensor:
            terms = self._terms(piece, self._dropout) / steps
            totals.append(terms.detach())
            return terms[0] + config.logit_penalty * terms[2]

        lr = config.lr_at(progress) * min(1, self._updates / max(config.warmup_updates, 1))
        self._optimizer.step(map(loss_of, self._pieces(batch)), lr)
        loss, accuracy, _ = torch.stack(totals).sum(0)
        return {"loss": loss, "accuracy": accuracy, "learning_rate": torch.tensor(lr)}, None

    @torch.no_grad()
    def assess(self, batches: Iterable[dict[str, Tensor]]) -> dict[str, float]:
        sums, steps = np.zeros(3), 0
        for piece in chain.from_iterable(map(self._pieces, batches)):
            sums += self._terms(piece, None).cpu().numpy()
            steps += int(piece["mask"].sum())
        return {"loss": float(sums[0] / steps), "accuracy": float(sums[1] / steps)} if steps else {}

    def _pieces(self, batch: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        on_cpu = self._compute.device.type == "cpu"
        count = min(-(-batch["mask"].numel() // _CPU_STEPS), len(batch["mask"])) if on_cpu else 1
        columns = [column.tensor_split(count) for column in batch.values()]
        return [dict(zip(batch, piece, strict=True)) for piece in zip(*columns, strict=True)]

    def _obs(self, batch: dict[str, Tensor]) -> Tensor:
        """(B * T, stack, bytes). Frames are stacked on the device, so each is sent there once."""
        return batch["frames"].unfold(1, self._stack, 1).transpose(2, 3).flatten(0, 1)

    def logits(self, batch: dict[str, Tensor], dropout: torch.Generator | None = None) -> Tensor:
        inputs = self.network.encoder.prepare(self._obs(batch), self._compute.dtype)
        with self._compute.autocast():
            seen = self.network.see(inputs).unflatten(0, batch["mask"].shape)
            logits: Tensor = self.network(
                batch["returns"], seen, batch["action"], batch["timestep"], dropout
            )
        return logits

    def _terms(self, batch: dict[str, Tensor], dropout: torch.Generator | None) -> Tensor:
        """Summed over the real steps: the loss, the hits, the top logit's square."""
        logits, action = self.logits(batch, dropout).flatten(0, 1), batch["action"].flatten()
        top, guess = logits.max(1)
        losses = F.cross_entropy(logits, action, reduction="none")
        if not self._config.offline:
            played = logits / self._config.explore_temperature
            surprise = F.cross_entropy(played, action, reduction="none")
            weights = _OWN_WEIGHT * batch["advantage"].flatten().clamp(0, _MOST_ADVANTAGE)
            losses = torch.where(batch["own"].flatten(), weights * surprise, losses)
        terms = losses, guess == action, top.square()
        return (torch.stack(terms) * batch["mask"].flatten()).sum(1)

    def weights(self) -> Weights:
        return to_arrays(self.network.state_dict())

    def state(self) -> Weights:
        return self._optimizer.state() | {"updates": np.array(self._updates)}

    def restore(self, weights: Weights, state: Weights) -> None:
        self.network.load_state_dict(to_tensors(weights))
        self._optimizer.restore(state)
        self._updates = int(state["updates"])
