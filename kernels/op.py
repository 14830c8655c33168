"""`wkv`, and its registration with torch."""

from typing import Any

import torch
from torch import Tensor

from .native import TILE, Inputs, Kernel, forward_outputs, kernel_for
from .reference import wkv_reference

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def wkv(
    time_decay: Tensor,
    time_first: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-4's attention (Peng et al. 2023): per channel, y[t] is a weighted mean of v[:t + 1].

    With w = exp(time_decay), token i < t weighs exp(k[i] - (t - 1 - i) * w), and token t itself
    weighs exp(time_first + k[t]).

    `time_decay` and `time_first` are (C,); `k`, `v` and the result `y` are (B, T, C). Where `reset`
    (B, T) is nonzero, the history is cleared before that token. To go on with a sequence, pass the
    returned state (B, 2, C): the past's weighted mean of v, and the log of its total weight.
    """
    result: tuple[Tensor, Tensor] = torch.ops.playfield.wkv(
        time_decay, time_first, k, v, state, reset
    )
    return result


def _check(inputs: Inputs) -> None:
    k = inputs.k
    if k.ndim != 3:
        raise ValueError(f"wkv: k must be (B, T, C), not {tuple(k.shape)}")
    batch, steps, channels = k.shape
    shapes = (channels,), (channels,), k.shape, k.shape, (batch, 2, channels), (batch, steps)
    for name, tensor, shape in zip(Inputs._fields, inputs, shapes, strict=True):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(
                f"wkv: k is {tuple(k.shape)}, so {name} must be {tuple(shape)}, "
                f"not {tuple(tensor.shape)}"
            )
        if tensor.device != k.device:
            raise ValueError(f"wkv: k is on {k.device}, but {name} is on {tensor.device}")
        if name != "reset" and tensor.dtype not in _FLOATS:
            raise ValueError(f"wkv: {name} must be fp32, bf16, fp16 or fp64, not {tensor.dtype}")


def _choose(
    time_decay: Tensor,
    time_first: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """torch.compile does not look into an op, so building a kernel here breaks no graph."""
    _check(Inputs(time_decay, time_first, k, v, state, reset))
    dtype = torch.promote_types(k.dtype, v.dtype)
    if k.numel() == 0:
        return (k + v).to(dtype), _unchanged(state, k.to(dtype))
    reset = None if reset is None else reset.bool()
    if dtype == torch.float64 or kernel_for(k.device) is None:
        return wkv_reference(time_decay, time_first, k.to(dtype), v.to(dtype), state, reset)
    # Few CPU compilers vectorise conversions from fp16, and torch does.
    stored = torch.float32 if dtype == torch.float16 and k.is_cpu else dtype
    k, v = k.to(stored).contiguous(), v.to(stored).contiguous()
    floats = time_decay.float(), time_first.float(), k, v, None if state is None else state.float()
    needs_grad = any(each is not None and each.requires_grad for each in floats)
    y, new_state, _ = torch.ops.playfield.wkv_forward(
        *floats, reset, needs_grad and torch.is_grad_enabled()
    )
    return y.to(dtype), new_state


def _unchanged(state: Tensor | None, k: Tensor) -> Tensor:
    dtype = torch.promote_types(k.dtype, torch.float32)
    if state is not None:
        return state.to(dtype, copy=True)
    mean = k.new_zeros(k.shape[::2], dtype=dtype)
    return torch.stack([mean, mean - torch.inf], 1)


def _prepare(arguments: tuple[Any, ...]) -> tuple[Kernel, Inputs]:
    inputs = Inputs._make(None if each is None else each.contiguous() for each in arguments)
    if (kernel := kernel_for(inputs.k.device)) is None:  # a graph that was compiled elsewhere
        raise RuntimeError(f"wkv has no compiled kernel on {inputs.k.device}")
    return kernel, inputs


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    kernel, inputs = _prepare(arguments[:6])
    return kernel.forward(inputs, for_backward=arguments[6])


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernel, inputs = _prepare(arguments[:6])
    return kernel.backward(inputs, *(each.contiguous() for each in arguments[6:]))


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    k = arguments[2]
    return forward_outputs(k, TILE[k.device.type], for_backward=arguments[6])


def _fake_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    k, new_state = arguments[2], arguments[6]
    grad_time, grad_state = new_state.new_empty(2, k.shape[2]), new_state.new_empty(new_state.shape)
    return grad_time, k.new_empty(k.shape), k.new_empty(k.shape), grad_state


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *output[1:])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)  # or autograd would fill a copy of the checkpoints with zeros


def _differentiate(
    ctx: Any, grad_y: Tensor | None, grad_new_state: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    *arguments, new_state, checkpoints = ctx.saved_tensors
    inputs = Inputs._make(arguments)
    if checkpoints.shape[1] == 0:  # a graph that was traced without gradients
        with torch.no_grad():
            checkpoints = torch.ops.playfield.wkv_forward(*inputs, True)[2]
    grad_time, grad_k, grad_v, grad_state = torch.ops.playfield.wkv_backward(
        *inputs,
        new_state,
        checkpoints,
        torch.zeros_like(inputs.k) if grad_y is None else grad_y,
        torch.zeros_like(new_state) if grad_new_state is None else grad_new_state,
    )
    return (
        *grad_time.unbind(),
        grad_k,
        grad_v,
        None if inputs.state is None else grad_state,
        None,
        None,
    )


def _refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("wkv has second derivatives only in float64")


def _register() -> None:
    """Not `custom_op`, whose first call spends seconds importing the compiler."""
    tensors = "Tensor time_decay, Tensor time_first, Tensor k, Tensor v"
    torch.library.define(
        "playfield::wkv", f"({tensors}, Tensor? state=None, Tensor? reset=None) -> (Tensor, Tensor)"
    )
    torch.library.impl("playfield::wkv", "CompositeImplicitAutograd", _choose)

    name, tensors = "playfield::wkv_forward", f"{tensors}, Tensor? state, Tensor? reset"
    torch.library.define(name, f"({tensors}, bool for_backward) -> (Tensor, Tensor, Tensor)")
    torch.library.impl(name, tuple(TILE), _forward)
    torch.library.register_fake(name, _fake_forward)
    torch.library.register_autograd(name, _differentiate, setup_context=_save)

    name = "playfield::wkv_backward"
    tensors += ", Tensor new_state, Tensor checkpoints, Tensor grad_y, Tensor grad_new_state"
    torch.library.define(name, f"({tensors}) -> (Tensor, Tensor, Tensor, Tensor)")
    torch.library.impl(name, tuple(TILE), _backward)
    torch.library.register_fake(name, _fake_backward)
    torch.library.register_autograd(name, _refuse_second_derivative)


if not hasattr(
    torch.ops.playfield, "wkv"
):  # `kernels` and `playfield.kernels` may both be imported
    _register()
