"""The CPU's compiler gets these in place of operators that it lacks or would run slowly."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order

aten: Any = torch.ops.aten
LINEAR: Any = torch.ops.mkldnn._linear_pointwise.default
_LEAST_MULTIPLICATIONS = 2e6


def adam(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    highest: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    decoupled: bool = False,
) -> None:
    """Do what torch's fused Adam or AdamW does, in operators that fuse with the gradient's."""
    # These are stored, or the compiler would work them out again for every few weights.
    counts = torch.stack(steps)
    sizes = force_stride_order(lr / (1 - beta1**counts), (1,))
    corrections = force_stride_order((1 - beta2**counts).rsqrt(), (1,))
    for number, weight in enumerate(weights):
        gradient = -gradients[number] if maximize else gradients[number]
        if weight_decay and decoupled:
            weight.mul_(1 - lr * weight_decay)
        elif weight_decay:
            gradient = gradient + weight_decay * weight
        mean = means[number].lerp_(gradient, 1 - beta1)
        square = squares[number].lerp_(gradient * gradient, 1 - beta2)
        if amsgrad:
            square = highest[number].copy_(torch.maximum(highest[number], square))
        weight.sub_(sizes[number] * mean / (square.sqrt() * corrections[number] + eps))


def product(a: Tensor, b: Tensor) -> Tensor:
    """Stand for `mm`. In fp32 torch asks MKL, which on AMD has half of oneDNN's speed."""
    is_large = a.numel() * b.shape[1] >= _LEAST_MULTIPLICATIONS
    # oneDNN is given a row for each column of `b`, so a large one must lie that way already.
    is_ready = b.t().is_contiguous() or len(b) <= len(a)
    if a.dtype == torch.float32 and is_large and is_ready:
        return LINEAR(a, b.t(), None, "none", [], "")  # type: ignore[no-any-return]
    return a @ b


def add_product(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
    """Stand for `addmm`."""
    if scales or a.dtype != torch.float32:
        return aten.addmm(bias, a, b, **scales)  # type: ignore[no-any-return]
    return product(a, b) + bias


REWRITES: dict[str, Any] = {
    "aten.mm.default": product,
    "aten.addmm.default": add_product,
    "aten._fused_adam_.default": adam,
    "aten._fused_adam_.tensor_lr": adam,
    "aten._fused_adamw_.default": partial(adam, decoupled=True),
    "aten._fused_adamw_.tensor_lr": partial(adam, decoupled=True),
}
