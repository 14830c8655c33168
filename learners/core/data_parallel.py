"""Data-parallel learners each take a share of every batch, and all apply the same gradient.

A learner's loss is scaled so that its mean over the learners is the loss of the whole batch.
Whatever else depends on the whole batch, such as a normaliser, goes through `mean` or `least`.
"""

import ipaddress
import os
import socket
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor

from playfield.replay.common.errors import LearnerError, PlayfieldError, WorkerLostError

dist: Any = torch.distributed  # whose stubs leave out most of its process groups

Rendezvous = str | tuple[str, int]  # a file that all learners see, or what rank 0 has opened
_SIGNS_OF_A_LOST_PEER = ("ncclRemoteError", "ncclSystemError", "communicator was aborted")


class DataParallel:
    """This is one learner's link to the others. With a single learner it changes nothing and costs
    nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._store: Any = None
        self._group: Any = None

    def open(self, address: str) -> int:
        """On rank 0, start the store where the others meet, and return its port."""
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
        """Meet the other learners, and wait until all are there. `address` is this machine's."""
        timeout = timedelta(seconds=seconds)
        if isinstance(rendezvous, str):
            self._store = dist.FileStore(rendezvous, self.size)
        elif self._store is None:
            self._store = dist.TCPStore(*rendezvous, timeout=timeout)
        if device.type == "cuda":
            _choose_interface(address)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = dist.ProcessGroupNCCL(self._store, self.rank, self.size, options)
        else:
            gloo = dist.ProcessGroupGloo
            options = gloo._Options()  # the public way picks an interface by the host's name
            options._devices = [gloo.create_device(address)]
            options._timeout = timeout
            self._group = gloo(self._store, self.rank, self.size, options)
        self._connect(device)

    def _connect(self, device: torch.device) -> None:
        """NCCL connects at its first message. A fault there would be the same after a restart."""
        try:
            probe = torch.ones(1, device=device)
            self._group.allreduce([probe]).wait()
            probe.item()  # which waits for the device
        except RuntimeError as error:
            if device.type != "cuda":
                raise self._failure(error, on_gpu=False) from error
            raise LearnerError(
                f"learner-{self.rank} cannot connect to the others ({_one_line(error)}); "
                "NCCL_DEBUG=INFO shows why, and NCCL_SOCKET_IFNAME chooses the network"
            ) from error

    def _failure(self, error: RuntimeError, on_gpu: bool) -> PlayfieldError:
        """Only a lost learner is worth a restart. gloo fails in no other way."""
        if on_gpu and not any(sign in str(error) for sign in _SIGNS_OF_A_LOST_PEER):
            return LearnerError(f"learner-{self.rank} failed in NCCL: {_one_line(error)}")
        return WorkerLostError(f"learner-{self.rank} lost another learner")

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        try:
            self._group.allreduce([tensor], options).wait()
        except RuntimeError as error:
            raise self._failure(error, tensor.is_cuda) from error
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        """Return the mean over the learners, with no gradient unless there is only one."""
        if self.size == 1:
            return tensor
        return self._reduce(tensor.detach() / self.size, dist.ReduceOp.SUM)

    def total(self, tensor: Tensor) -> Tensor:
        """Return the sum over the learners."""
        return self.size * self.mean(tensor)

    def least(self, tensor: Tensor) -> Tensor:
        """Return the minimum over the learners."""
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
        """Return what to divide a learner's sum by, when it is over `count` of a batch's steps."""
        return self.mean(count.float()).clamp(min=1 / self.size)

    def share(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return this learner's term of `average`, which carries the gradient."""
        steps = tuple(range(-mask.ndim, 0))
        return (values * mask).sum(steps) / self.share_of(mask.sum())

    def average(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return the mean over all learners' steps where `mask` is true. `mask` is shaped as the
        last axes of `values`."""
        return self.mean(self.share(values, mask))

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Replace each parameter's gradient with its mean over the learners."""
        if self.size == 1:
            return
        trained = [each for each in parameters if each.requires_grad]
        # A network with a random branch may reach a parameter in only some of the learners.
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in trained]
        reached = [each.new_full((1,), float(each.grad is not None)) for each in trained]
        pieces = [each.flatten() for each in gradients]
        joined = self.mean(torch.cat([*pieces, *reached]))  # one message
        *means, shares = joined.split([*map(len, pieces), len(trained)])
        # Reading these back stalls a GPU, so only a learner that lacks a gradient does.
        is_used = shares.tolist() if any(each.grad is None for each in trained) else []
        for number, (parameter, gradient) in enumerate(zip(trained, gradients, strict=True)):
            if parameter.grad is not None or is_used[number]:
                parameter.grad = gradient.copy_(means[number].view(gradient.shape))


def _choose_interface(address: str) -> None:
    """Keep NCCL on the network by which the nodes know each other. Left to itself it takes the
    first interface, which the others may not reach."""
    if ipaddress.ip_address(address).is_loopback:
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"  # without the sign, a name is a prefix
        return
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            interface, _, _alias = name.partition(":")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _one_line(error: Exception) -> str:
    """NCCL gives the cause in the last of its lines."""
    return " ".join(str(error).split())
