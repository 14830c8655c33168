"""`wkv` as a torch op: opcheck, autocast, torch.compile and bad input."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from playfield.kernels import native, wkv
from playfield.kernels.reference import wkv_reference

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def draw(place="cpu", steps=37, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (5,), (5,), (2, steps, 5), (2, steps, 5), (2, 2, 5)
    floats = [torch.randn(shape, generator=generator).to(place) for shape in shapes]
    floats[2:4] = (each.to(dtype) for each in floats[2:4])
    reset = torch.rand(2, steps, generator=generator).to(place) < 0.1
    return (*(each.requires_grad_() for each in floats), reset)


def with_gradients(function, inputs):
    y, state = function(*inputs)
    return y, state, *torch.autograd.grad(y.square().sum() + state.sum(), inputs[:5])


@on_each_device
def test_opcheck(place):
    ops, inputs = torch.ops.playfield, draw(place)
    tile = native.TILE[place]
    torch.library.opcheck(ops.wkv, (*inputs, tile))
    torch.library.opcheck(ops.wkv, (*draw(place, dtype=torch.bfloat16)[:4], None, None, tile))
    inputs = [each.detach() for each in inputs]
    y, state, checkpoints = ops.wkv(*inputs, tile)
    torch.library.opcheck(ops.wkv_backward, (*inputs, checkpoints, y, state))
    with pytest.raises(ValueError, match="what `wkv` has prepared"):
        ops.wkv(inputs[0].bfloat16(), *inputs[1:], tile)


@on_each_device
def test_compiles_as_one_graph_for_any_length(place):
    compiled = torch.compile(wkv, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps in (37, 16, 150):
        inputs = draw(place, steps)
        with torch.compiler.set_stance("default" if steps == 37 else "fail_on_recompile"):
            actual = with_gradients(compiled, inputs)
        torch.testing.assert_close(actual, with_gradients(wkv, inputs))


@on_each_device
def test_inductor_keeps_the_op_whole(place):
    inputs = draw(place)
    compiled = torch.compile(lambda *arguments: wkv(*arguments), fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(wkv, inputs))


def test_a_compiled_graph_shows_whether_there_was_a_kernel(use_kernel):
    """torch's caches on disk are keyed by this graph, and outlive the install of a compiler."""
    inputs, graphs = draw(steps=2), []
    for kernel in (native.kernel_for(torch.device("cpu")), None):
        use_kernel(kernel)
        torch.compiler.reset()
        compiled = torch.compile(wkv, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(wkv, inputs))
    assert ["playfield.wkv" in graph.code for graph in graphs] == [True, False]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, outputs in self.calls:
            for old, new in zip(*map(tree_leaves, (outputs, op(*args, **kwargs))), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def test_a_dispatch_mode_can_record_both_passes_and_replay_them_on_new_values():
    inputs = draw()
    with Tape() as tape:
        recorded = with_gradients(wkv, inputs)
    inputs[3].data.neg_()
    tape.replay()
    torch.testing.assert_close(recorded, with_gradients(wkv, inputs), rtol=0, atol=0)


def test_a_dispatch_mode_sees_the_backward_pass_of_an_eager_call():
    y, _ = wkv(*draw())
    with Tape() as tape:
        y.sum().backward()
    assert torch.ops.playfield.wkv_backward.default in [op for op, *_ in tape.calls]


def test_forward_mode_and_torch_func_agree_with_the_backward_pass():
    decay, first, k, v, state, reset = (each.detach() for each in draw(steps=5))

    def of_keys(keys):
        return wkv(decay, first, keys, v, state, reset)[0]

    jacobian = torch.autograd.functional.jacobian(of_keys, k, vectorize=True)
    assert jacobian.abs().max() > 0.1
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        torch.testing.assert_close(transform(of_keys)(k), jacobian)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(of_keys(forward_ad.make_dual(k, v))).tangent
    torch.testing.assert_close(tangent, torch.tensordot(jacobian, v, 3))


def test_outputs_may_change_in_place_and_be_recomputed(device):
    def then_cleared(*inputs):
        y, state = wkv(*inputs)
        kept = y.clone(), state.clone()
        y.detach().zero_(), state.detach().fill_(-torch.inf)
        return kept

    inputs = draw(device)
    for function in (then_cleared, partial(checkpoint, wkv, use_reentrant=False)):
        torch.testing.assert_close(with_gradients(function, inputs), with_gradients(wkv, inputs))


def test_autocast_leaves_the_state_and_the_sums_in_fp32(device):
    decay, first, k, v, state, reset = draw(device)
    with torch.autocast(device, torch.bfloat16):
        k, v = k @ torch.eye(5, device=device), v @ torch.eye(5, device=device)
        y, new_state = wkv(decay, first, k, v, state, reset)
    expected = wkv_reference(decay, first, k.double(), v.double(), state, reset)
    assert (y.dtype, new_state.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(y, expected[0].bfloat16())
    torch.testing.assert_close(new_state, expected[1].float())
    assert torch.autograd.grad(y.sum(), decay)[0].dtype == torch.float32


def test_a_model_held_in_bf16_and_mixed_dtypes():
    decay, first, k, v = (each.detach().bfloat16().requires_grad_() for each in draw()[:4])
    y, state = wkv(decay, first, k, v.float())
    torch.testing.assert_close((y, state), wkv(decay.float(), first.float(), k.float(), v.float()))
    assert torch.autograd.grad(y.sum(), decay)[0].dtype == torch.bfloat16


def test_a_graph_traced_without_gradients_still_has_them():
    inputs = draw()
    traced = with_gradients(lambda *each: torch.ops.playfield.wkv(*each, 0)[:2], inputs)
    torch.testing.assert_close(traced, with_gradients(wkv, inputs))


def test_inference_mode():
    inputs = draw()
    with torch.inference_mode():
        outputs = wkv(*inputs)
    torch.testing.assert_close(outputs, wkv(*inputs))


def test_a_second_derivative_is_refused_and_not_silently_wrong():
    inputs = draw()
    (grad,) = torch.autograd.grad(wkv(*inputs)[0].sum(), inputs[2], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives only in float64"):
        grad.sum().backward()


@pytest.mark.parametrize(
    ("index", "tensor", "message"),
    [
        (0, torch.zeros(1, 1, 5), r"time_decay must be \(5,\), not \(1, 1, 5\)"),
        (1, torch.zeros(4), r"time_first must be \(5,\)"),
        (2, torch.zeros(37, 5), r"k must be \(B, T, C\), not \(37, 5\)"),
        (3, torch.zeros(2, 36, 5), r"k is \(2, 37, 5\), so v must be"),
        (4, torch.zeros(2, 3, 5), r"state must be \(2, 2, 5\)"),
        (5, torch.zeros(37, 2), r"reset must be \(2, 37\)"),
        (3, torch.zeros(2, 37, 5, dtype=torch.int64), "v must be fp32.* not torch.int64"),
        (0, torch.zeros(5, device="meta"), "k is on cpu, but time_decay is on meta"),
        (5, torch.zeros(2, 37, device="meta"), "reset is on meta"),
    ],
)
def test_bad_input_is_named(index, tensor, message):
    inputs = list(draw())
    inputs[index] = tensor
    with pytest.raises(ValueError, match=message):
        wkv(*inputs)


@needs_gpu
def test_runs_on_the_current_stream_and_in_a_cuda_graph():
    inputs = [each.detach() for each in draw("cuda", 300)]
    wkv(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a side stream; work on any other would not be captured
        captured = wkv(*inputs)
    inputs[3].neg_()
    graph.replay()
    torch.testing.assert_close(captured, wkv(*inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_its_inputs():
    second = [each.cpu() for each in with_gradients(wkv, draw("cuda:1"))]
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(second, with_gradients(wkv, draw()), atol=1e-4, rtol=1e-4)
