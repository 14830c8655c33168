"""A network that is not being trained can keep its weights in a low precision."""

from collections.abc import Iterator

import torch
from torch import nn


class KeepsPrecision(nn.Module):
    """This marks a user's layers, which stay in fp32 and rely on autocast. BatchNorm, for one,
    cannot have weights in bf16 beside its statistics."""


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return the context in which layers compute in `dtype`."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def cast_parameters(network: nn.Module, dtype: torch.dtype) -> None:
    """Round all weights once, so that the network runs in `dtype` with no autocast. Its buffers
    hold scales, which must stay exact."""
    for module in _our_modules(network):
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(dtype)
        if hasattr(module, "input_dtype"):
            module.input_dtype = dtype  # type: ignore[assignment]


def cast_layers(network: nn.Module, dtype: torch.dtype) -> None:
    """Round once only those weights that autocast would round at every step."""
    for module in _our_modules(network):
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(dtype)


def _our_modules(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, KeepsPrecision):
        yield module
        for child in module.children():
            yield from _our_modules(child)
