"""Data-parallel learners. Each takes a share of every batch, and all apply the same gradient.

A learner's loss is scaled so that its mean over the team is the loss of the whole batch. Whatever
else depends on the whole batch, such as a normaliser, goes through `mean` or `least`.
"""

import ipaddress
import os
import socket
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from playfield.replay.common.errors import LearnerError, WorkerLostError

dist: Any = torch.distributed  # whose stubs leave out most of its process groups

Rendezvous = str | tuple[str, int]  # a file that all learners see, or what rank 0 has opened


class DataParallel:
    """Of one learner, it changes nothing and costs nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._store: Any = None
        self._group: Any = None

    def open(self, address: str) -> int:
        """On rank 0, start the store where the others meet. Returns its port."""
        # Left to itself the store would listen on every interface.
        listener = socket.create_server((address, 0))
        port = int(listener.getsockname()[1])
        self._store = dist.TCPStore(
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return port

    def join(
        self, rendezvous: Rendezvous, address: str, device: torch.device, seconds: float
    ) -> None:
        """`address` is this machine's."""
        timeout = timedelta(seconds=seconds)
        if isinstance(rendezvous, str):
            self._store = dist.FileStore(rendezvous, self.size)
        self._store = store = self._store or dist.TCPStore(*rendezvous, timeout=timeout)
        if device.type == "cuda":
            if ipaddress.ip_address(address).is_loopback:
                os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
        else:
            gloo = dist.ProcessGroupGloo
            options = gloo._Options()  # the public way picks an interface by the host's name
            options._devices, options._timeout = [gloo.create_device(address)], timeout
            self._group = gloo(store, self.rank, self.size, options)

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        try:
            self._group.allreduce([tensor], options).wait()
        except RuntimeError as error:
            raise WorkerLostError(f"learner-{self.rank} lost another learner") from error
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        """Over the learners, with no gradient unless there is only one."""
        if self.size == 1:
            return tensor
        return self._reduce(tensor.detach() / self.size, dist.ReduceOp.SUM)

    def total(self, tensor: Tensor) -> Tensor:
        return self.size * self.mean(tensor)

    def least(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        return self._reduce(tensor.detach().clone(), dist.ReduceOp.MIN)

    def most(self, tensor: Tensor) -> Tensor:
        """Return the maximum over the learners."""
        return tensor if self.size == 1 else -self.least(-tensor)

    def check_in_step(self, parameters: Iterable[Tensor]) -> None:
        """Refuse to go on if the learners' weights differ, since all but one would be wasted."""
        if self.size == 1:
            return
        sums = torch.stack([each.detach().double().sum() for each in parameters])
        if not torch.allclose(self.least(sums), self.most(sums), rtol=1e-6, atol=1e-6):
            raise LearnerError(
                "the learners' weights differ after an update; step with playfield's Optimizer, "
                "which averages their gradients"
            )

    def share_of(self, count: Tensor) -> Tensor:
        """What to divide a learner's sum by, when it is over `count` of the batch's steps."""
        return self.mean(count.float()).clamp(min=1 / self.size)

    def share(self, values: Tensor, mask: Tensor) -> Tensor:
        """This learner's term of `average`, which has the gradient."""
        steps = tuple(range(-mask.ndim, 0))
        return (values * mask).sum(steps) / self.share_of(mask.sum())

    def average(self, values: Tensor, mask: Tensor) -> Tensor:
        """Over the real steps of all learners. `mask` is shaped as the last axes of `values`."""
        return self.mean(self.share(values, mask))

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self.size == 1:
            return
        gradients = [each.grad for each in parameters if each.grad is not None]
        joined = self.mean(torch.cat([each.flatten() for each in gradients]))  # one message
        for own, mean in zip(gradients, joined.split([g.numel() for g in gradients]), strict=True):
            own.copy_(mean.view(own.shape))
