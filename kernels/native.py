"""Load the compiled kernels, and call them on tensors through their C interface."""

import ctypes
import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .build import SOURCES, BuildError, Compiler, build, cpu_compiler, cuda_compiler

# Tokens between the states that the backward pass starts from. Eight fit a GPU thread's registers.
TILE = {"cpu": 16, "cuda": 8}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SCRATCH_ROWS = 4
_THREADS_PER_MULTIPROCESSOR = 512

_NUMBERS = "batch steps channels dtype spans span_steps threads device"
_POINTERS = """stream time_decay time_first k v state reset y new_state checkpoints scratch
    grad_y grad_new_state grad_k grad_v grad_state grad_time"""


class Problem(ctypes.Structure):
    """A problem is the C interface's one argument. csrc/problem.h describes the fields."""

    _fields_ = [(name, ctypes.c_int64) for name in _NUMBERS.split()] + [
        (name, ctypes.c_void_p) for name in _POINTERS.split()
    ]


class Inputs(NamedTuple):
    """These are the arguments of `wkv`.

    A kernel needs them contiguous, with the parameters and the state fp32, and `reset` bool.
    """

    time_decay: Tensor
    time_first: Tensor
    k: Tensor
    v: Tensor
    state: Tensor | None
    reset: Tensor | None

    def check(self) -> None:
        """Raise ValueError unless the shapes, devices and dtypes fit one another."""
        k = self.k
        if k.ndim != 3:
            raise ValueError(f"wkv: k must be (B, T, C), not {tuple(k.shape)}")
        batch, steps, channels = k.shape
        shapes = (channels,), (channels,), k.shape, k.shape, (batch, 2, channels), (batch, steps)
        for name, tensor, shape in zip(self._fields, self, shapes, strict=True):
            if tensor is None:
                continue
            if tensor.shape != shape:
                raise ValueError(
                    f"wkv: k is {tuple(k.shape)}, so {name} must be {tuple(shape)}, "
                    f"not {tuple(tensor.shape)}"
                )
            if tensor.device != k.device:
                raise ValueError(f"wkv: k is on {k.device}, but {name} is on {tensor.device}")
            if name != "reset" and tensor.dtype not in (*DTYPES, torch.float64):
                raise ValueError(
                    f"wkv: {name} must be fp32, bf16, fp16 or fp64, not {tensor.dtype}"
                )


@dataclass(frozen=True)
class Kernel:
    """A kernel is a loaded library, with the sizes that its work is cut by."""

    library: ctypes.CDLL
    tile: int
    capacity: int = 0  # the threads that fill the GPU; 0 never cuts time

    def cut(self, batch: int, steps: int, channels: int) -> tuple[int, int]:
        """Return the number of spans in time, and their length.

        Cutting time reads the inputs twice, so it is done only where the sequences and channels
        alone would leave over half of the GPU idle.
        """
        tiles = _ceil_div(steps, self.tile)
        wanted_spans = max(1, self.capacity // (batch * channels))
        span_tiles = max(2, _ceil_div(tiles, wanted_spans))
        return _ceil_div(tiles, span_tiles), span_tiles * self.tile

    def forward(self, inputs: Inputs, for_backward: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return y, the new state and the checkpoints, which are kept only `for_backward`."""
        y, new_state, checkpoints = forward_outputs(inputs.k, self.tile if for_backward else 0)
        self._call(inputs, y=y, new_state=new_state, checkpoints=checkpoints)
        return y, new_state, checkpoints

    def backward(
        self, inputs: Inputs, checkpoints: Tensor, grad_y: Tensor, grad_new_state: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the gradients of the two time parameters as (2, C), of k, v and the state."""
        batch, steps, channels = inputs.k.shape
        spans, _ = self.cut(batch, steps, channels)
        shares = checkpoints.new_empty(batch * spans, 2, channels)
        grad_k, grad_v, grad_state = backward_outputs(inputs)
        self._call(
            inputs,
            checkpoints=checkpoints.contiguous(),
            grad_y=grad_y.contiguous(),
            grad_new_state=None if grad_new_state is None else grad_new_state.contiguous(),
            grad_k=grad_k,
            grad_v=grad_v,
            grad_state=grad_state,
            grad_time=shares,
        )
        return shares.sum(0), grad_k, grad_v, grad_state  # in a fixed order, unlike atomic adds

    def _call(self, inputs: Inputs, **arrays: Tensor | None) -> None:
        k = inputs.k
        batch, steps, channels = k.shape
        spans, span_steps = self.cut(batch, steps, channels)
        if spans > 1:
            arrays["scratch"] = inputs.time_decay.new_empty(batch, spans, _SCRATCH_ROWS, channels)
        problem = Problem(batch, steps, channels, DTYPES.index(k.dtype), spans, span_steps)
        for name, array in (inputs._asdict() | arrays).items():
            if array is not None and array.numel():
                setattr(problem, name, array.data_ptr())
        problem.threads = torch.get_num_threads()
        if k.is_cuda:
            problem.device = k.device.index
            problem.stream = torch.cuda.current_stream(k.device).cuda_stream
        with torch.cuda.device(k.device) if k.is_cuda else nullcontext():
            if error := self.library.wkv(ctypes.byref(problem)):
                raise RuntimeError(f"wkv failed on {k.device}: {error.decode()}")


def _ceil_div(number: int, divisor: int) -> int:
    """Round up in whole numbers, which a tracer's symbolic sizes need."""
    return (number + divisor - 1) // divisor


def forward_outputs(k: Tensor, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate y, the new state and the checkpoints, of which a `tile` of 0 keeps none."""
    batch, steps, channels = k.shape
    count = _ceil_div(steps, tile) + 1 if tile else 0
    return (
        k.new_empty(batch, steps, channels),
        k.new_empty(batch, 2, channels, dtype=torch.float32),
        k.new_empty(batch, count, 3, channels, dtype=torch.float32),
    )


def backward_outputs(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the gradients of k, of v, and of the state, which is empty if there is none."""
    k = inputs.k
    state_shape = (0,) if inputs.state is None else inputs.state.shape
    return k.new_empty(k.shape), k.new_empty(k.shape), inputs.time_decay.new_empty(state_shape)


def load(compiler: Compiler, source: Path, tile: int) -> ctypes.CDLL:
    """Build `source` unless it is in the cache, and load it."""
    path = build(compiler, source, (f"-DWKV_TILE={tile}", f"-DWKV_SCRATCH_ROWS={_SCRATCH_ROWS}"))
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"{error}; delete {path.parent}, or set XDG_CACHE_HOME to a disk that may hold programs"
        ) from error
    library.wkv.restype = ctypes.c_char_p
    return library


def load_cuda(capability: tuple[int, int], device_index: int) -> ctypes.CDLL:
    """Load the CUDA kernel, and check that the driver can run it on this GPU."""
    library = load(cuda_compiler(capability), SOURCES / "cuda.cu", TILE["cuda"])
    library.wkv_check.restype = ctypes.c_char_p
    if error := library.wkv_check(device_index):
        raise BuildError(f"{error.decode()}; install a CUDA toolkit that this driver supports")
    return library


def make_kernel(device: torch.device) -> Kernel:
    """Return a kernel for this CPU or GPU, or raise BuildError."""
    if device.type == "cpu":
        return Kernel(load(cpu_compiler(), SOURCES / "cpu.cpp", TILE["cpu"]), TILE["cpu"])
    gpu = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device):
        library = load_cuda((gpu.major, gpu.minor), device.index)
    return Kernel(library, TILE["cuda"], gpu.multi_processor_count * _THREADS_PER_MULTIPROCESSOR)


_kernels: dict[torch.device, Kernel | None] = {}
_said: set[str] = set()  # the types of device that have had their warning


def kernel_for(device: torch.device) -> Kernel | None:
    """Return the device's kernel, built on first use, or None where plain PyTorch has to do.

    Threads that get here together all build, which is safe, while a lock would hang a child forked
    in the meantime.
    """
    if device not in _kernels:
        try:
            _kernels[device] = make_kernel(device) if device.type in TILE else None
        except BuildError as error:
            _kernels[device] = None
            if device.type not in _said:
                _said.add(device.type)
                logging.getLogger(__name__).warning(
                    "wkv is using plain PyTorch on %s, which is slow: %s", device.type, error
                )
    return _kernels[device]
