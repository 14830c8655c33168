"""A GPU that is not there. Its tensors claim to be on `cuda`, and so take every branch that is
meant for one, CUDA's autocast rules included, but the CPU holds and computes their values.

It refuses what a GPU would, and lists each op that would be launched and each wait for the device.
It knows nothing of streams, so it cannot show that they are ordered.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import ClassVar
from unittest.mock import MagicMock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from playfield.kernels import native
from playfield.kernels.capture.recorder import Recorder

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
aten = torch.ops.aten
COPIES = (aten._to_copy.default, aten.copy_.default)
LAUNCHES_NOTHING = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense")


class GpuTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return gpu.__torch_dispatch__(op, types, args, kwargs)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))  # which marks a parameter
        return copy

    def __repr__(self):
        return f"on the GPU: {values_of(self)}"

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a cuda tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def record_stream(self, stream):
        pass


class Generator(torch.Generator):
    on_gpu: ClassVar = {}  # by address, since an op is handed a new Python object

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if torch.device(device).type == "cuda":
            cls.on_gpu[generator._cdata] = generator
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return CUDA if self._cdata in self.on_gpu else CPU


def values_of(tensor):
    """A CPU tensor on the same memory."""
    with torch._C._DisableTorchDispatch():
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *layout)


def on_gpu(values):
    return Tensor._make_subclass(
        GpuTensor, values, dispatch_device=True, device_for_backend_keys=CUDA
    )


def lstm_cell(from_input, from_hidden, cell, *biases):
    """Returns the hidden state, the cell, and the gates before their activations."""
    gates = from_input + from_hidden + sum(each for each in biases if each is not None)
    return *lstm_outputs(gates, cell), gates


def lstm_outputs(gates, cell):
    enter, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def lstm_cell_backward(grad_hidden, grad_next_cell, cell, next_cell, gates, has_bias):
    enter, keep, candidate, show = gates.chunk(4, 1)
    enter, keep, candidate, show = enter.sigmoid(), keep.sigmoid(), candidate.tanh(), show.sigmoid()
    grad_hidden = 0 if grad_hidden is None else grad_hidden
    grad = grad_hidden * show * (1 - next_cell.tanh() ** 2)
    grad = grad if grad_next_cell is None else grad + grad_next_cell
    by_gate = [
        grad * candidate * enter * (1 - enter),
        grad * cell * keep * (1 - keep),
        grad * enter * (1 - candidate**2),
        grad_hidden * next_cell.tanh() * show * (1 - show),
    ]
    grad_gates = torch.cat(by_gate, 1)
    return grad_gates, grad * keep, grad_gates.sum(0) if has_bias else None


def wkv_in_any_dtype(op, *args):
    """The CPU's kernel has no fp16. These outputs are stored in k's dtype: y, or two gradients."""
    k = args[2]
    widened = tree_map_only(Tensor, lambda x: x.float() if x.dtype == k.dtype else x, args)
    narrow = (0,) if op is WKV_OPS[0] else (1, 2)
    return tuple(x.to(k.dtype) if n in narrow else x for n, x in enumerate(op(*widened)))


WKV_OPS = torch.ops.playfield.wkv.default, torch.ops.playfield.wkv_backward.default
ONLY_ON_CUDA = {
    aten._thnn_fused_lstm_cell.default: lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: lstm_cell_backward,
    **{op: partial(wkv_in_any_dtype, op) for op in WKV_OPS},
}


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.waits = [], []

    @contextmanager
    def watching(self):
        """Yields the launches and the waits of what runs inside."""
        seen = SimpleNamespace(launches=[], waits=[])
        launches, waits = len(self.launches), len(self.waits)
        yield seen
        seen.launches, seen.waits = self.launches[launches:], self.waits[waits:]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op is torch.ops.prim.device.default:
            return CUDA
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        reads_gpu = any(isinstance(each, GpuTensor) for each in tensors)
        device = kwargs.get("device")
        makes_gpu = device.type == "cuda" if device else reads_gpu
        if not (reads_gpu or makes_gpu):
            kwargs.pop("pin_memory", None)
            return op(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # where composite ops arrive whole
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        self._inspect(op, args, kwargs, leaves, makes_gpu)

        originals = {}

        def unwrap(tensor):
            values = values_of(tensor) if isinstance(tensor, GpuTensor) else tensor
            originals[id(values)] = tensor
            return values

        def wrap(values):
            if op._schema.is_mutable and id(values) in originals:
                assert originals[id(values)].shape == values.shape, f"{op} resizes a tensor"
                return originals[id(values)]
            return on_gpu(values) if makes_gpu else values

        if device:
            kwargs["device"] = CPU
        # A view of a plain tensor is plain, even in inference mode.
        with torch.inference_mode(tensors[0].is_inference()) if op.is_view else nullcontext():
            args, kwargs = tree_map_only(Tensor, unwrap, (args, kwargs))
            return tree_map_only(Tensor, wrap, ONLY_ON_CUDA.get(op, op)(*args, **kwargs))

    def _inspect(self, op, args, kwargs, leaves, makes_gpu):
        name = op.overloadpacket.__name__
        on_host = [x for x in leaves if isinstance(x, Tensor) and not isinstance(x, GpuTensor)]
        if op in COPIES:
            is_async = kwargs.get("non_blocking") or args[2:] == (True,)
            if (on_host or not makes_gpu) and not is_async:
                self.waits.append("copy")
        elif name.startswith("index") and on_host and isinstance(args[0], GpuTensor):
            self.waits.append(name)  # torch copies the indices over
        elif any(each.ndim for each in on_host):
            raise RuntimeError(f"{op} got tensors on both cuda and the CPU")
        if any(
            isinstance(x, torch._C.Generator) and x._cdata not in Generator.on_gpu for x in leaves
        ):
            raise RuntimeError(f"{op} on cuda got a generator of the CPU")
        is_masked = any(getattr(each, "dtype", None) == torch.bool for each in leaves[1:])
        has_unknown_shape = torch.Tag.dynamic_output_shape in op.tags
        if torch.Tag.data_dependent_output in op.tags or (
            is_masked if op is aten.index.Tensor else has_unknown_shape
        ):
            self.waits.append(name)
        if not op.is_view and not name.startswith(LAUNCHES_NOTHING):
            self.launches.append(name)


gpu = FakeGpu()


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it changes nothing in a capture, and replays on the same addresses."""

    def __init__(self):
        super().__init__()
        self.calls, self.generators = [], set()

    def register_generator_state(self, generator):
        self.generators.add(generator._cdata)

    def capture_begin(self, pool, capture_error_mode):
        self.stack = ExitStack()
        self.stack.enter_context(Recorder(CUDA, []).rehearsing())  # which undoes the effects
        self.stack.enter_context(self)

    def capture_end(self):
        self.stack.close()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        generator = kwargs.get("generator")
        assert generator is None or generator._cdata in self.generators
        result = op(*args, **kwargs)
        if not op.is_view and op.namespace != "prim":
            self.calls.append((op, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        with gpu.watching() as seen:
            for op, args, kwargs, old in self.calls:
                for a, b in zip(tree_leaves(old), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(a, Tensor):
                        a.copy_(b)
        assert seen.waits == []  # no capture would allow one
        gpu.launches[len(gpu.launches) - len(seen.launches) :] = ["graph"]


def plug_in():
    """Make torch use the fake for the rest of this process."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    answers = {
        "_lazy_init": None,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_device": 0,
        "device_count": 1,
        "get_device_name": "a fake GPU",
        "synchronize": None,
        "graph_pool_handle": None,
        "get_sync_debug_mode": 0,
        "set_sync_debug_mode": None,
        "manual_seed_all": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "Event", "current_stream"):
        setattr(torch.cuda, name, MagicMock())
    torch.cuda.stream = torch.cuda.device = lambda _: nullcontext()
    torch.cuda.CUDAGraph = Graph
    torch.cuda.default_generators = (torch.default_generator,)
    torch.Generator = Generator
    native._kernels[CUDA] = native.kernel_for(CPU)
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(GpuTensor)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then shows its copy to the device
    gpu.__enter__()
