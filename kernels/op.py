"""`wkv` checks its input, and picks the way to compute it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .autograd import Direct, is_traced
from .native import Inputs, kernel_for
from .reference import empty_state, wkv_reference


def wkv(
    time_decay: Tensor,
    time_first: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute RWKV-4's attention (Peng et al. 2023), and return it with the new state.

    In each channel, y[t] is a weighted mean of v[:t + 1]. With w = exp(time_decay), token i < t
    weighs exp(k[i] - (t - 1 - i) * w), and token t itself weighs exp(time_first + k[t]).

    `time_decay` and `time_first` are (C,); `k`, `v` and the result `y` are (B, T, C). Where `reset`
    (B, T) is nonzero, the history is cleared before that token. To go on with a sequence, pass the
    returned state (B, 2, C): the past's weighted mean of v, and the log of its total weight.
    """
    Inputs(time_decay, time_first, k, v, state, reset).check()
    dtype = torch.promote_types(k.dtype, v.dtype)
    if k.numel() == 0:  # the sum keeps every input in the graph
        y = (k + v + time_decay + time_first).to(dtype)
        new_state = empty_state(k.to(dtype))
        if state is not None:
            new_state = state.to(new_state.dtype, copy=True)
        return y, new_state
    if reset is not None:
        reset = reset.bool().contiguous()
    # The kernels have only a backward derivative.
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    # ONNX has no such op. The first test spares eager calls the import of torch.onnx.
    for_onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    tile = 0 if dtype == torch.float64 or transformed or for_onnx else _tile(k.device)
    if not tile:
        return wkv_reference(time_decay, time_first, k.to(dtype), v.to(dtype), state, reset)

    # Few CPU compilers vectorise conversions from fp16, and torch does.
    stored = torch.float32 if dtype == torch.float16 and k.is_cpu else dtype
    dense_k = _dense(k, stored)
    floats = (
        _dense(time_decay),
        _dense(time_first),
        dense_k,
        _dense(v, stored),
        None if state is None else _dense(state),
    )
    learning = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in floats)
    direct = not is_traced() and type(dense_k) is Tensor
    run: Any = Direct.apply if direct else torch.ops.playfield.wkv
    y, new_state, _ = run(*floats, reset, tile if learning else 0)
    if stored != dtype:
        y = y.to(dtype)
    return y, new_state


def _dense(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def _tile(device: torch.device) -> int:
    """Return the tokens between this device's checkpoints, or 0 if it has no kernel."""
    kernel = kernel_for(device)
    return kernel.tile if kernel else 0


# torch.compile then builds the kernel while tracing, and its caches tell the outcomes apart. This
# is all that `assume_constant_result` does, besides spending seconds on importing the compiler.
_tile._dynamo_marked_constant = True  # type: ignore[attr-defined]
