"""These parts check WKV's CUDA kernels, and time them beside their peers."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch

from playfield.benchmarks import wkv_peers as peers
from playfield.benchmarks.gpu_parts.bench import Bench
from playfield.kernels import native, wkv

Job = Callable[[], object]
OVER_SERIAL = 1, 1, 3, 20  # for each of the shapes
SHARE_OF_BANDWIDTH = 0.5
BOUNDS = {torch.float32: 2e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def _shapes(bench: Bench) -> list[peers.Shape]:
    native.make_kernel(torch.empty(0, device=bench.device).device)  # raises where `wkv` falls back
    return [(b, t if bench.on_gpu else t // 30, c) for b, t, c in peers.SHAPES]


def check(bench: Bench) -> None:
    """Check that the op is accurate and repeatable on each shape, in each precision."""
    for shape in _shapes(bench):
        with bench.attempt(f"wkv {shape}"):
            _check_shape(bench, shape)
    with bench.attempt("a state and resets"):
        _check_state(bench)
    if bench.on_gpu and torch.cuda.mem_get_info()[0] > 36e9:
        _check_offsets(bench)
    else:
        bench.note("Not run on over 2^31 elements, which needs 36 GB on a GPU")


def _check_shape(bench: Bench, shape: peers.Shape) -> None:
    for dtype, bound in BOUNDS.items():
        problem = peers.draw(shape, bench.device, dtype)
        first, again = (peers.both_passes(peers.ours, problem) for _ in range(2))
        exact = peers.both_passes(peers.pytorch_loop, [each.double() for each in problem])
        error = peers.error(first, exact)
        bench.check(f"{shape} {dtype}, error", error, bound)
        bench.check(f"{shape} {dtype}, gap between two runs", peers.error(first, again), 0)


def _check_state(bench: Bench) -> None:
    """Check what the learners and the policies use, and the peers do not have."""
    torch.manual_seed(0)
    for steps in (1, 300):
        *inputs, grad_y = peers.draw((4, steps, 96), bench.device)
        inputs.append(torch.randn(4, 2, 96, device=bench.device))
        reset = torch.rand(4, steps, device=bench.device) < 0.02
        results = []
        for dtype in (torch.float32, torch.float64):  # the latter takes the PyTorch loop
            leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
            decay, first, k, v, state = leaves
            y, new_state = wkv(decay, first, k, v, state, reset)
            gradients = torch.autograd.grad((y * grad_y).sum() + new_state.sum(), leaves)
            results.append((y.detach(), new_state.detach(), *gradients))
        error = peers.error(*results)
        bench.check(f"{steps} step(s) from a state, error", error, BOUNDS[torch.float32])


def _check_offsets(bench: Bench) -> None:
    """Check that the last sequence of a batch of over 2^31 elements equals itself run alone."""
    problem = peers.draw((2050, 1024, 1024), bench.device, torch.bfloat16)
    y, _, _, grad_k, grad_v = peers.both_passes(peers.ours, problem)
    alone = peers.both_passes(peers.ours, problem[:2] + [each[-1:].float() for each in problem[2:]])
    error = peers.error((y[-1:], grad_k[-1:], grad_v[-1:]), (alone[0], *alone[3:]))
    bench.check("over 2^31 elements, error", error, BOUNDS[torch.bfloat16])


def time(bench: Bench) -> None:
    """Time both passes. Eager calls are mostly Python's time, so the targets are for graphs."""
    shapes = _shapes(bench)
    for shape, target in zip(shapes, OVER_SERIAL, strict=True):
        with bench.attempt(f"wkv {shape}"):
            _race(bench, shape, "the serial kernel", peers.Serial.apply, target)
    for shape in shapes[1:]:
        with bench.attempt(f"bandwidth at {shape}"):
            _bandwidth(bench, shape)
    if bench.on_gpu and importlib.util.find_spec("fla"):
        for shape in shapes:
            _race(bench, shape, "flash-linear-attention", peers.flash_linear_attention, 1)
    else:
        bench.note("flash-linear-attention is left out: it needs a GPU and fla-core")


def _in_a_graph(bench: Bench, job: Job) -> Job:
    """Return the same launches as a CUDA graph's replay. A rehearsal has none. The caller must
    keep the job's tensors alive."""
    if not bench.on_gpu:
        return job
    job()  # which builds and loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job()
    return graph.replay


def _race(bench: Bench, shape: peers.Shape, name: str, peer: peers.Wkv, target: float) -> None:
    problem = peers.draw(shape, bench.device)
    ours, theirs = (partial(peers.both_passes, each, problem) for each in (peers.ours, peer))
    bench.note(f"{shape}: {name} differs by {peers.error(theirs(), ours()):.1e}", is_shown=False)
    jobs: dict[str, Job] = {
        "ours": _in_a_graph(bench, ours),
        "theirs": _in_a_graph(bench, theirs),
        "eager": ours,
    }
    ms = peers.time_in_turns(jobs, 0.1)
    times = f"{shape} takes {ms['ours']:.3f} ms, or {ms['eager']:.3f} with no graph"
    bench.target(f"{times}; speed over {name}", ms["theirs"] / ms["ours"], target)


def _bandwidth(bench: Bench, shape: peers.Shape) -> None:
    """Compare how fast the op moves its eight arrays with how fast a large copy moves two."""
    source, target = torch.randn(2, 2 ** (27 if bench.on_gpu else 22), device=bench.device)
    full, half = (peers.draw(shape, bench.device, each) for each in (torch.float32, torch.bfloat16))
    jobs: dict[str, Job] = {
        "copy": lambda: target.copy_(source),
        "fp32": _in_a_graph(bench, partial(peers.both_passes, peers.ours, full)),
        "bf16": _in_a_graph(bench, partial(peers.both_passes, peers.ours, half)),
    }
    ms = peers.time_in_turns(jobs, 0.1)
    ours = 8 * full[2].nbytes / ms["fp32"] / 1e6
    copy = 2 * source.nbytes / ms["copy"] / 1e6
    bench.note(f"{shape}: {ms['fp32']:.3f} ms in fp32, {ms['bf16']:.3f} in bf16", is_shown=False)
    what = f"{shape} moves {ours:,.0f} GB/s; share of a copy's {copy:,.0f}"
    bench.target(what, ours / copy, SHARE_OF_BANDWIDTH)
