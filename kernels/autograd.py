"""The kernels under autograd: as `torch.library` ops for tracers, and directly for eager calls.

Both take the six `Inputs` and `tile`, which is the kernel's, or 0 if no gradient will be wanted.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .native import DTYPES, TILE, Inputs, Kernel, backward_outputs, forward_outputs, kernel_for


def is_traced() -> bool:
    """Return whether a compiler or a dispatch mode is watching, which must be shown the ops."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _kernel(inputs: Inputs) -> Kernel:
    kernel = kernel_for(inputs.k.device)
    if kernel is None:  # a graph that was exported elsewhere
        raise RuntimeError(f"wkv has no compiled kernel on {inputs.k.device}")
    return kernel


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, checkpoints = output
    ctx.save_for_backward(*inputs[:6], checkpoints)
    ctx.mark_non_differentiable(checkpoints)
    ctx.set_materialize_grads(False)  # or autograd would fill a copy of the checkpoints with zeros


def _differentiate(
    backward: Callable[..., tuple[Tensor, ...]],
    ctx: Any,
    grad_y: Tensor | None,
    grad_new_state: Tensor | None,
    grad_checkpoints: None,
) -> tuple[Tensor | None, ...]:
    *arguments, checkpoints = ctx.saved_tensors
    inputs = Inputs._make(arguments)
    if checkpoints.shape[1] == 0:  # a graph that was traced without gradients
        with torch.no_grad():
            *_, checkpoints = torch.ops.playfield.wkv(*inputs, _kernel(inputs).tile)
    if grad_y is None:
        grad_y = torch.zeros_like(inputs.k)
    grad_time, grad_k, grad_v, grad_state = backward(inputs, checkpoints, grad_y, grad_new_state)
    grad_decay, grad_first = grad_time.unbind()
    grad_given_state = None if inputs.state is None else grad_state
    return grad_decay, grad_first, grad_k, grad_v, grad_given_state, None, None  # reset and tile


def _backward_op(inputs: Inputs, *others: Tensor | None) -> Any:
    return torch.ops.playfield.wkv_backward(*inputs, *others)


class Direct(torch.autograd.Function):
    """This calls the kernels directly.

    The dispatcher would take longer than a GPU does for most problems.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return y, the new state and the checkpoints, for the six `Inputs` and `tile`."""
        inputs = Inputs._make(arguments[:6])
        tile = arguments[6]
        kernel = _kernel(inputs)
        output = kernel.forward(inputs, for_backward=tile > 0)
        ctx.kernel = kernel
        _save(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        """Return a gradient or None for each argument of `forward`."""

        def direct(inputs: Inputs, *others: Any) -> Any:
            return ctx.kernel.backward(_contiguous(inputs), *others)

        # Only the op is seen by a tracer, refuses a second derivative, and is batched by `vmap`.
        plain = not (is_traced() or torch.is_grad_enabled()) and all(
            each is None or torch._C._has_storage(each) for each in grads
        )
        return _differentiate(direct if plain else _backward_op, ctx, *grads)


def _contiguous(tensors: tuple[Any, ...]) -> Inputs:
    """Return contiguous inputs, since hooks and compilers may hand back another layout."""
    return Inputs._make(None if each is None else each.contiguous() for each in tensors)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _contiguous(arguments[:6])
    tile = arguments[6]
    kernel = _kernel(inputs)
    k = inputs.k
    dtypes = torch.float32, torch.float32, k.dtype, k.dtype, torch.float32, torch.bool
    wrong = any(x is not None and x.dtype != dtype for x, dtype in zip(inputs, dtypes, strict=True))
    if wrong or k.dtype not in DTYPES or not k.numel() or tile not in (0, kernel.tile):
        raise ValueError("this op takes only what `wkv` has prepared; call that")
    inputs.check()
    return kernel.forward(inputs, for_backward=tile > 0)


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = _contiguous(arguments[:6])
    return _kernel(inputs).backward(inputs, *arguments[6:])


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs = Inputs._make(arguments[:6])
    return forward_outputs(inputs.k, tile=arguments[6])


def _fake_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = Inputs._make(arguments[:6])
    grad_time = inputs.time_decay.new_empty(2, inputs.k.shape[2])
    return grad_time, *backward_outputs(inputs)


def _refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("wkv has second derivatives only in float64")


def _register() -> None:
    """Define both ops without `custom_op`, whose first call spends seconds on imports."""
    name = "playfield::wkv"
    inputs = (
        "Tensor time_decay, Tensor time_first, Tensor k, Tensor v, Tensor? state, Tensor? reset"
    )
    torch.library.define(name, f"({inputs}, int tile) -> (Tensor, Tensor, Tensor)")
    torch.library.impl(name, tuple(TILE), _forward)
    torch.library.register_fake(name, _fake_forward)
    torch.library.register_autograd(
        name, partial(_differentiate, _backward_op), setup_context=_save
    )

    name = "playfield::wkv_backward"
    inputs += ", Tensor checkpoints, Tensor grad_y, Tensor? grad_new_state"
    torch.library.define(name, f"({inputs}) -> (Tensor, Tensor, Tensor, Tensor)")
    torch.library.impl(name, tuple(TILE), _backward)
    torch.library.register_fake(name, _fake_backward)
    torch.library.register_autograd(name, _refuse_second_derivative)


_register()
