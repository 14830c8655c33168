"""WKV in plain PyTorch: for float64, for other devices, and where there is no compiler."""

import torch
from torch import Tensor

_NO_SCALE = -1e38  # as in csrc/arithmetic.h, which gives the reasons for these constants


def empty_state(k: Tensor) -> Tensor:
    mean = k.new_zeros(k.shape[::2], dtype=torch.promote_types(k.dtype, torch.float32))
    return torch.stack([mean, mean - torch.inf], 1)


def wkv_reference(
    time_decay: Tensor,
    time_first: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes and returns what `wkv` does. The sums over the past are num and den, times e^scale.
    The result is the same at any scale, so no gradient needs to pass through the choice of one."""
    dtype = torch.promote_types(k.dtype, torch.float32)
    w, u = time_decay.to(dtype).clamp(max=69).exp(), time_first.to(dtype)
    mean, log_weight = (empty_state(k) if state is None else state.to(dtype)).unbind(1)
    scale = log_weight.detach().clamp(min=_NO_SCALE)
    den = (log_weight.clamp(min=_NO_SCALE) - scale).exp()
    num = mean.masked_fill(scale <= _NO_SCALE, 0) * den
    outputs = []
    for t, (key, value) in enumerate(
        zip(k.to(dtype).unbind(1), v.to(dtype).unbind(1), strict=True)
    ):
        if reset is not None:
            clear = reset[:, t, None]
            num, den = num.masked_fill(clear, 0), den.masked_fill(clear, 1)
            scale = scale.masked_fill(clear, _NO_SCALE)
        top = torch.maximum(scale, key.detach() + u.detach())
        past, fresh = (scale - top).exp(), (key - top + u).exp()
        outputs.append(torch.addcmul(past * num, fresh, value) / torch.addcmul(fresh, past, den))
        faded = scale - w.detach()
        top, rounding = torch.maximum(faded, key.detach()), scale - faded - w
        rounding = rounding - rounding.detach() * (faded.abs() >= 1e5)
        past, fresh = (faded - top + rounding).exp(), (key - top).exp()
        num, den = torch.addcmul(past * num, fresh, value), torch.addcmul(fresh, past, den)
        scale = top
    return torch.stack(outputs, 1).to(k.dtype), torch.stack([num / den, scale + den.log()], 1)
