"""The benchmarks compare these implementations of WKV, and time and check them here."""

import ctypes
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from playfield.kernels import build, wkv

SHAPES = (32, 90, 128), (128, 150, 512), (8, 1024, 768), (1, 16384, 512)
SERIAL_SOURCE = Path(__file__).with_name("serial_wkv.cu")
Shape = tuple[int, int, int]
Wkv = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def ours(time_decay: Tensor, time_first: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return y from Playfield's op."""
    return wkv(time_decay, time_first, k, v)[0]


def pytorch_loop(time_decay: Tensor, time_first: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Run the usual recurrence, with what makes it fast under autograd: `unbind` and `stack` in
    place of indexing, fused multiply-adds, and no gradient through the maxima."""
    w = time_decay.exp()
    num = den = torch.zeros_like(k[:, 0])
    scale = torch.full_like(num, -1e38)
    outputs = []
    for key, value in zip(k.unbind(1), v.unbind(1), strict=True):
        boosted = key + time_first
        top = torch.maximum(scale, boosted.detach())
        past = (scale - top).exp_()
        fresh = (boosted - top).exp_()
        outputs.append(torch.addcmul(past * num, fresh, value) / torch.addcmul(fresh, past, den))
        faded = scale - w
        scale = torch.maximum(faded.detach(), key.detach())
        past = (faded - scale).exp_()
        fresh = (key - scale).exp_()
        num = torch.addcmul(past * num, fresh, value)
        den = torch.addcmul(fresh, past, den)
    return torch.stack(outputs, 1)


def flash_linear_attention(time_decay: Tensor, time_first: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return y from flash-linear-attention's RWKV-4 kernel."""
    from fla.ops.rwkv4 import fused_recurrent_rwkv4

    start = _fla_start(k.shape, k.device)
    y: Tensor = fused_recurrent_rwkv4(time_decay, time_first, k, v, start)[0]
    return y


@cache
def _fla_start(shape: torch.Size, device: torch.device) -> Tensor:
    state = torch.zeros(shape[0], 3, 1, shape[2], device=device)
    state[:, 2] = -1e38
    return state


class Serial(torch.autograd.Function):
    """This calls the kernel in serial_wkv.cu, in fp32."""

    @staticmethod
    def forward(ctx: Any, time_decay: Tensor, time_first: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return y (B, T, C)."""
        arrays = time_decay, time_first, k, v, torch.empty_like(k)
        _call_serial(*arrays)
        ctx.save_for_backward(*arrays)
        return arrays[-1]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the four inputs."""
        grad_k, grad_v, *scratch = (torch.empty_like(grad_y) for _ in range(4))
        grad_time = grad_y.new_empty(len(grad_y), 2, grad_y.shape[2])
        _call_serial(*ctx.saved_tensors, grad_y, grad_k, grad_v, grad_time, *scratch)
        return *grad_time.sum(0), grad_k, grad_v


def _call_serial(*arrays: Tensor) -> None:
    k = arrays[2]
    pointers = (ctypes.c_void_p * 11)(*(each.data_ptr() for each in arrays))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if k.is_cuda else 0)
    error = _serial_library(k.is_cuda).serial(*map(ctypes.c_int64, k.shape), pointers, stream)
    if error:
        raise RuntimeError(f"the serial kernel failed with CUDA error {error}")


@cache
def _serial_library(on_gpu: bool) -> ctypes.CDLL:
    if on_gpu:
        library = build.build(
            build.cuda_compiler(torch.cuda.get_device_capability()), SERIAL_SOURCE
        )
    else:
        library = build.build(build.cpu_compiler(), SERIAL_SOURCE, ("-x", "c++"))
    return ctypes.CDLL(str(library))


def draw(shape: Shape, device: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Return a problem: the parameters, over RWKV-4's initial range, then k, v and y's gradient."""
    generator = torch.Generator(device).manual_seed(0)
    decay = torch.linspace(-5, 3, shape[2], device=device)
    first = torch.randn(shape[2], generator=generator, device=device) / 2 - 1.2
    data = (torch.randn(shape, generator=generator, device=device, dtype=dtype) for _ in range(3))
    return [decay, first, *data]


def both_passes(function: Wkv, problem: list[Tensor]) -> tuple[Tensor, ...]:
    """Return y, and the gradients of the four inputs."""
    inputs = [each.detach().requires_grad_() for each in problem[:4]]
    y = function(*inputs)
    return y.detach(), *torch.autograd.grad(y, inputs, problem[4])


def error(actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> float:
    """Return the worst relative distance of any of the tensors, or NaN if there is one."""
    pairs = zip(actual, expected, strict=True)
    return float(torch.stack([(a.to(e) - e).norm() / e.norm() for a, e in pairs]).max())


def stream_bytes(problem: list[Tensor]) -> Callable[[], object]:
    """Return a job with the least traffic of both passes: five arrays read and three written."""
    k, v, grad_y = problem[2:]
    y, grad_k, grad_v = (torch.zeros_like(k) for _ in range(3))
    return lambda: (torch.add(k, v, out=y), torch.add(k, v, out=grad_k), grad_v.copy_(grad_y))


def time_in_turns(jobs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Return each job's median milliseconds over five turns, each of about `seconds`."""

    def turn(job: Callable[[], object], repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / repeats

    repeats = {}
    for name, job in jobs.items():
        turn(job, 1)
        repeats[name] = max(1, int(seconds / turn(job, 1)))
    turns = [{name: turn(job, repeats[name]) for name, job in jobs.items()} for _ in range(5)]
    return {name: 1e3 * median(each[name] for each in turns) for name in jobs}
