"""WKV in plain PyTorch: for float64, for other devices, and where there is no compiler."""

import torch
from torch import Tensor

_NO_SCALE = -1e38  # as in csrc/arithmetic.h, which gives the reasons for these constants


def empty_state(k: Tensor) -> Tensor:
    """Return the state (B, 2, C) before any token: a mean of 0, with no weight."""
    batch, _, channels = k.shape
    mean = k.new_zeros((batch, channels), dtype=torch.promote_types(k.dtype, torch.float32))
    return torch.stack([mean, mean - torch.inf], 1)


def wkv_reference(
    time_decay: Tensor,
    time_first: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute what `wkv` does, a token at a time.

    The sums over the past are num and den, times e^scale. The result is the same at any scale, so
    no gradient needs to pass through the choice of one.
    """
    dtype = torch.promote_types(k.dtype, torch.float32)
    w = time_decay.to(dtype).clamp(max=69).exp()
    u = time_first.to(dtype)
    if state is None:
        state = empty_state(k)
    mean, log_weight = state.to(dtype).unbind(1)
    scale = log_weight.detach().clamp(min=_NO_SCALE)
    den = (log_weight.clamp(min=_NO_SCALE) - scale).exp()
    num = mean.masked_fill(scale <= _NO_SCALE, 0) * den
    keys = k.to(dtype).unbind(1)
    values = v.to(dtype).unbind(1)
    outputs = []
    for t, (key, value) in enumerate(zip(keys, values, strict=True)):
        if reset is not None:
            clear = reset[:, t, None]
            num = num.masked_fill(clear, 0)
            den = den.masked_fill(clear, 1)
            scale = scale.masked_fill(clear, _NO_SCALE)

        # The output weighs this token with the bonus u.
        top = torch.maximum(scale, key.detach() + u.detach())
        past = (scale - top).exp()
        fresh = (key - top + u).exp()
        outputs.append(torch.addcmul(past * num, fresh, value) / torch.addcmul(fresh, past, den))

        # The sums then decay by w, and take this token in without its bonus.
        faded = scale - w.detach()
        top = torch.maximum(faded, key.detach())
        rounding = scale - faded - w
        rounding = rounding - rounding.detach() * (faded.abs() >= 1e5)
        past = (faded - top + rounding).exp()
        fresh = (key - top).exp()
        num = torch.addcmul(past * num, fresh, value)
        den = torch.addcmul(fresh, past, den)
        scale = top
    y = torch.stack(outputs, 1).to(k.dtype)
    new_state = torch.stack([num / den, scale + den.log()], 1)
    return y, new_state
