"""Messages and checkpoints hold tensors as NumPy arrays, which open on any device."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from playfield.actors.interfaces import Weights


def to_arrays(tensors: Mapping[str, Tensor], prefix: str = "") -> Weights:
    """Return contiguous copies on the host. Floats of a low precision become fp32."""
    return {prefix + name: _to_array(tensor) for name, tensor in tensors.items()}


def _to_array(tensor: Tensor) -> np.ndarray:
    dtype = torch.float32 if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype
    layout = torch.contiguous_format
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=layout).numpy()


def to_tensors(arrays: Weights, prefix: str = "") -> dict[str, Tensor]:
    """Return copies of the arrays whose names start with `prefix`, named without it."""
    return {name: torch.from_numpy(array.copy()) for name, array in under(arrays, prefix).items()}


def under(arrays: Weights, prefix: str) -> Weights:
    """Return the arrays whose names start with `prefix`, named without it."""
    return {n.removeprefix(prefix): array for n, array in arrays.items() if n.startswith(prefix)}


def optimizer_arrays(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor], prefix: str
) -> Weights:
    """Return the optimizer's state for each of these parameters, under that parameter's name."""
    arrays: Weights = {}
    for name, parameter in parameters.items():
        state = optimizer.state.get(parameter, {})
        tensors = {key: torch.as_tensor(each) for key, each in state.items() if each is not None}
        arrays |= to_arrays(tensors, f"{prefix}{name}/")
    return arrays


def load_optimizer(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor], arrays: Weights
) -> None:
    """Give the optimizer the state that `optimizer_arrays` returned."""
    is_fused = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    for name, parameter in parameters.items():
        state = to_tensors(arrays, f"{name}/")
        for key, saved in state.items():
            if saved.shape == parameter.shape and key != "step":
                # Fused Adam reads raw memory, so each moment must be laid out as its parameter is.
                state[key] = torch.empty_like(parameter).copy_(saved)
            elif saved.ndim or is_fused:
                state[key] = saved.to(parameter.device)
        optimizer.state[parameter] = state
