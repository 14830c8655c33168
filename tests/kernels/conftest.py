from pathlib import Path

import pytest
import torch

from playfield.kernels import build, native


@pytest.fixture(scope="session")
def host_grid():
    source = Path(__file__).with_name("host_grid.cpp")
    return native.load(build.cpu_compiler(), source, native.TILE["cuda"])


@pytest.fixture
def use_kernel(monkeypatch):
    """Makes `wkv` use this kernel for CPU tensors, or plain PyTorch for None."""
    return lambda kernel: monkeypatch.setitem(native._kernels, torch.device("cpu"), kernel)


@pytest.fixture(params=["cpu", "pytorch", "grid-whole", "grid-few", "grid-many", "cuda"])
def device(request, host_grid, use_kernel):
    """Each way of computing `wkv`. The grids are the CUDA kernels, on GPUs of three sizes."""
    name = request.param
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if name in ("cpu", "cuda"):
        assert native.kernel_for(torch.empty(0, device=name).device) is not None
    elif name == "pytorch":
        use_kernel(None)
    else:
        capacity = {"grid-whole": 1, "grid-few": 60, "grid-many": 132 * 512}[name]
        use_kernel(native.Kernel(host_grid, native.TILE["cuda"], capacity))
    # Fills `empty` tensors with NaN, which shows any element that a kernel leaves unwritten.
    torch._C._set_deterministic_algorithms(True)
    yield "cuda" if name == "cuda" else "cpu"
    torch._C._set_deterministic_algorithms(False)
