"""A module's tensors as the arrays that messages and checkpoints hold, and back."""

import warnings

import numpy as np
import torch


def to_arrays(tensors: dict[str, torch.Tensor], prefix: str = "") -> dict[str, np.ndarray]:
    """Contiguous fp32 copies on the host, which open on any device."""
    return {
        prefix + name: tensor.detach()
        .to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
        .numpy()
        for name, tensor in tensors.items()
    }


def to_tensors(arrays: dict[str, np.ndarray], prefix: str = "") -> dict[str, torch.Tensor]:
    """Copies of the arrays whose names start with `prefix`, named without it."""
    return {name: torch.from_numpy(array.copy()) for name, array in under(arrays, prefix).items()}


def under(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {n.removeprefix(prefix): array for n, array in arrays.items() if n.startswith(prefix)}


def load_arrays(module: torch.nn.Module, arrays: dict[str, np.ndarray]) -> None:
    """Copies each weight once, since actors do this many times a second."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # only read
        module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
