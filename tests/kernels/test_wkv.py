"""Every implementation against float64 autograd on the formula."""

import ctypes
import math
import mmap
import random
import tempfile

import pytest
import torch

from playfield.kernels import native, wkv

NAMES = ("y", "new_state", "time_decay", "time_first", "k", "v", "state")


def formula(time_decay, time_first, k, v, state=None, reset=None):
    """Each output as a softmax over its whole history. A state is one more token, at time -1."""
    batch, steps, _ = k.shape
    w = time_decay.exp()
    if state is None:
        state = torch.stack([torch.zeros_like(k[:, 0]), torch.full_like(k[:, 0], -math.inf)], 1)
    keys, values = torch.cat([state[:, 1:], k], 1), torch.cat([state[:, :1], v], 1)
    reset = torch.zeros(batch, steps) if reset is None else reset
    episode = torch.cat([torch.zeros(batch, 1), reset.bool().cumsum(1)], 1)
    # Row t is the output of token t; the last row is what a further token would be handed.
    t, i = torch.arange(steps + 1)[:, None], torch.arange(-1, steps)
    logits = keys[:, None] - (t - 1 - i)[..., None] * w
    logits = torch.where((i == t)[..., None], keys[:, None] + time_first, logits)
    own_episode = torch.cat([episode[:, 1:], episode[:, -1:]], 1)
    seen = (i <= t) & (episode[:, None] == own_episode[:, :, None])
    logits = logits.masked_fill(~seen[..., None], -math.inf)
    means = (logits.softmax(2) * values[:, None]).sum(2)
    return means[:, :-1], torch.stack([means[:, -1], logits[:, -1].logsumexp(1)], 1)


def draw(shape, seed=0, state=True, resets=0.0, dtype=torch.float32):
    batch, steps, channels = shape
    generator = torch.Generator().manual_seed(seed)

    def normal(*size):
        return torch.randn(size, generator=generator)

    return {
        "time_decay": torch.rand(channels, generator=generator) * 9 - 6,
        "time_first": normal(channels),
        "k": (2 * normal(*shape)).to(dtype),
        "v": normal(*shape).to(dtype),
        "state": normal(batch, 2, channels) if state else None,
        "reset": torch.rand(batch, steps, generator=generator) < resets if resets else None,
    }


def cotangent(shape, generator):
    return torch.randint(-16, 17, shape, generator=generator) / 16  # exact in every dtype


def differentiate(function, inputs, device="cpu", dtype=None):
    """The outputs, and the gradients of a fixed random projection of both of them."""
    inputs = {name: each.detach().to(device) for name, each in inputs.items() if each is not None}
    leaves = {n: each.to(dtype).requires_grad_() for n, each in inputs.items() if n != "reset"}
    outputs = function(**inputs | leaves)
    generator = torch.Generator().manual_seed(1)
    cotangents = [cotangent(each.shape, generator).to(each) for each in outputs]
    grads = torch.autograd.grad(outputs, list(leaves.values()), cotangents)
    return {n: each.detach().cpu() for n, each in zip(NAMES, (*outputs, *grads), strict=False)}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, truth in expected.items():
        error = (actual[name].double() - truth).abs().max()
        assert error <= tolerance * truth.abs().max().clamp(min=1), name


def check(inputs, device, tolerance=1e-5):
    actual = differentiate(wkv, inputs, device)
    assert_close(actual, differentiate(formula, inputs, dtype=torch.float64), tolerance)
    return actual


def test_the_formula_by_hand():
    """w = ln 2 and u = ln 3, with zero keys: the weights are (3), (1, 3) and (1/2, 1, 3)."""
    decay, first = torch.tensor([math.log(math.log(2))]), torch.tensor([math.log(3)])
    k, v = torch.zeros(1, 3, 1), torch.tensor([4.0, 8, 2]).view(1, 3, 1)
    for function in (formula, wkv):
        y, state = function(decay, first, k, v)
        assert y.flatten().tolist() == pytest.approx([4, 28 / 4, 16 / 4.5])
        assert state.flatten().tolist() == pytest.approx([7 / 1.75, math.log(1.75)])


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 1, 70), (2, 16, 8), (2, 17, 33), (1, 5, 1031), (1, 1100, 2)], ids=str
)
def test_odd_sizes(device, shape):
    check(draw(shape), device)


def test_random_problems(device):
    rng = random.Random(0)
    for seed in range(25):
        shape = rng.randint(1, 3), rng.randint(1, 90), rng.randint(1, 19)
        check(draw(shape, seed, rng.random() < 0.5, rng.choice([0, 0.02, 0.3, 1])), device)


def test_a_reset_at_each_place_around_the_tiles_and_spans(device):
    inputs = draw((50, 50, 1)) | {"reset": torch.eye(50, dtype=torch.int64) * 2}
    check(inputs, device)


@pytest.mark.parametrize("offset", [-100, 100, "both"])
def test_keys_of_a_hundred(device, offset):
    inputs = draw((2, 300, 6), state=False, resets=0.005)
    inputs["k"] += 100 * inputs["v"].roll(1, 1).sign() if offset == "both" else offset
    check(inputs, device, 2e-5)


def test_a_slow_decay_is_not_lost_to_rounding(device):
    """The first key leads for the whole sequence, at a size where fp32 cannot subtract w."""
    inputs = draw((1, 1000, 2), state=False)
    inputs["time_decay"] = torch.tensor([-13.0, -12.0])
    inputs["k"] = torch.full_like(inputs["k"], 93)
    inputs["k"][:, 0], inputs["v"][:, 0] = 100, 5
    check(inputs, device, 5e-5)


def test_extreme_parameters(device):
    inputs = draw((2, 40, 6))
    inputs["time_decay"] = torch.tensor([-60.0, -20, 5, 9, 20, 80])
    inputs["time_first"] = torch.tensor([-90.0, 90, 0, -20, 20, 0])
    actual, expected = (
        differentiate(wkv, inputs, device),
        differentiate(formula, inputs, "cpu", torch.float64),
    )
    # Times w = e^80, the formula's own rounding would swamp this gradient, which is 0.
    expected["time_decay"][-2:] = 0
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("bonus", [-45.0, -38.0, 40.0, 55.0])
def test_either_side_of_the_limit_of_the_cpu_short_cut(device, bonus):
    inputs = draw((8, 60, 8))
    inputs["time_decay"].clamp_(max=0)
    inputs["time_first"].fill_(bonus)
    inputs["k"] *= 15
    check(inputs, device, 2e-5)


@pytest.mark.parametrize("mask", [-1e9, -math.inf])
def test_masked_keys_count_for_nothing(device, mask):
    inputs = draw((2, 70, 4), state=False)
    inputs["k"][:, 10:50] = mask
    inputs["time_decay"].clamp_(max=0)
    check(inputs, device)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-8), (torch.float16, 2**-11)])
def test_half_precision_is_only_rounded_once(device, dtype, tolerance):
    inputs = draw((2, 200, 9), resets=0.005, dtype=dtype)
    actual, expected = (
        check(inputs, device, tolerance),
        differentiate(formula, inputs, "cpu", torch.float64),
    )
    assert {actual[name].dtype for name in ("y", "k", "v")} == {dtype}
    for name in ("new_state", "time_decay", "time_first", "state"):
        assert_close({name: actual[name]}, {name: expected[name]}, 1e-5)


@pytest.mark.parametrize("mask", [-1e9, torch.finfo().min, -math.inf])
@pytest.mark.parametrize("after_a_reset", [False, True])
def test_left_padding_counts_for_nothing_even_in_a_call_of_its_own(device, mask, after_a_reset):
    def padded(time_decay, time_first, k, v):
        padding = torch.full((2, 200, 3), mask, device=device), torch.ones(2, 200, 3, device=device)
        reset = (torch.arange(200, device=device) == 3).expand(2, -1) & after_a_reset
        padding[0][:, : 3 * after_a_reset] = 0
        y, state = wkv(time_decay, time_first, *padding, None, reset)
        k, v = (torch.cat([pad[:, -21:], x], 1) for pad, x in zip(padding, (k, v), strict=True))
        later, state = wkv(time_decay, time_first, k, v, state)
        return later[:, 21:] + 0 * y.sum(), state

    inputs = draw((2, 20, 3), state=False)
    assert_close(differentiate(padded, inputs, device), check(inputs, device), 1e-5)


def test_non_contiguous_inputs(device):
    inputs = draw((3, 37, 10), resets=0.05)

    def strided(**tensors):
        spread = {n: torch.stack([each, each], -1)[..., 0] for n, each in tensors.items()}
        spread["k"] = tensors["k"].permute(2, 1, 0).contiguous().permute(2, 1, 0)
        assert not any(each.is_contiguous() for each in spread.values())
        y, state = wkv(**spread)
        return y.mT.contiguous().mT, state.mT.contiguous().mT  # so are the gradients that come back

    assert_close(differentiate(strided, inputs, device), check(inputs, device), 1e-6)


@pytest.mark.parametrize("cuts", [[1], [16, 16, 33], list(range(1, 60))])
def test_a_split_sequence_equals_the_whole(device, cuts):
    def in_pieces(time_decay, time_first, k, v, state, reset):
        outputs = []
        for piece in zip(*(each.tensor_split(cuts, 1) for each in (k, v, reset)), strict=True):
            y, state = wkv(time_decay, time_first, *piece[:2], state, piece[2])
            outputs.append(y)
        return torch.cat(outputs, 1), state

    inputs = draw((3, 60, 5), resets=0.02)
    assert_close(differentiate(in_pieces, inputs, device), check(inputs, device), 1e-5)


def test_the_state_of_no_tokens_is_an_empty_history(device):
    def after_nothing(time_decay, time_first, k, v):
        y, state = wkv(time_decay, time_first, k[:, :0], v[:, :0])
        assert y.shape == (2, 0, 3)
        return wkv(time_decay, time_first, k, v, state)

    inputs = draw((2, 40, 3), state=False)
    assert_close(differentiate(after_nothing, inputs, device), check(inputs, device), 1e-6)


@pytest.mark.parametrize("poisoned", ["k", "v"])
def test_a_nan_reaches_later_tokens_of_its_channel_until_a_reset(device, poisoned):
    inputs = draw((1, 70, 2)) | {"reset": torch.arange(70)[None] == 45}
    inputs[poisoned][0, 5, 1] = math.nan
    actual, expected = differentiate(wkv, inputs, device), torch.zeros(1, 70, 2, dtype=torch.bool)
    expected[0, 5:45, 1] = True
    assert torch.equal(actual["y"].isnan(), expected)
    assert actual["k"][:, 45:].isfinite().all() and actual["k"][..., 0].isfinite().all()


@pytest.mark.parametrize("output", [0, 1])
def test_either_output_alone_has_gradients(device, output):
    inputs, results = draw((2, 35, 3)), []
    for function, place, dtype in ((wkv, device, None), (formula, "cpu", torch.float64)):
        tensors = {n: each.to(place, dtype) for n, each in inputs.items() if each is not None}
        k = tensors["k"] = tensors["k"].clone().requires_grad_()
        results.append({"k": torch.autograd.grad(function(**tensors)[output].sum(), k)[0].cpu()})
    assert_close(*results, 1e-5)


def test_results_repeat_exactly_with_any_number_of_threads(device):
    inputs, threads = draw((3, 40, 192), resets=0.02), torch.get_num_threads()
    first = differentiate(wkv, inputs, device)
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            again = differentiate(wkv, inputs, device)
            assert all(torch.equal(first[name], again[name]) for name in first), count
    finally:
        torch.set_num_threads(threads)


def test_offsets_above_32_bits(host_grid, use_kernel, tmp_path):
    """The arrays are sparse files, and only the block with the last sequence runs."""
    batch, steps, channels = 2**22 + 1, 16, 64
    kernel = native.Kernel(host_grid, 8)
    use_kernel(kernel)
    small = draw((1, steps, channels), state=False)
    expected = differentiate(lambda **inputs: (wkv(**inputs)[0], 0 * inputs["k"]), small)

    def sparse(rows):
        with tempfile.TemporaryFile(dir=tmp_path) as file:
            file.truncate(batch * rows * channels * 4)
            memory = mmap.mmap(file.fileno(), 0)
        return torch.frombuffer(memory, dtype=torch.float32).view(batch, rows, channels)

    big = {name: sparse(steps) for name in ("k", "v", "y", "grad_y", "grad_k", "grad_v")}
    big |= {name: sparse(2) for name in ("new_state", "grad_new_state", "grad_state", "grad_time")}
    big["checkpoints"] = sparse(9)
    big["k"][-1], big["v"][-1], grad_y = small["k"], small["v"], big.pop("grad_y")
    grad_y[-1] = cotangent((steps, channels), torch.Generator().manual_seed(1))
    inputs = native.Inputs(small["time_decay"], small["time_first"], big["k"], big["v"], None, None)
    only_last_block = ctypes.c_bool.in_dll(host_grid, "only_last_block")
    only_last_block.value = True
    try:
        kernel._call(inputs, **big)
        kernel._call(inputs, **big, grad_y=grad_y)
    finally:
        only_last_block.value = False
    for name, result in (("y", "y"), ("k", "grad_k"), ("v", "grad_v")):
        assert torch.equal(big[result][-1:], expected[name])


def test_float64_passes_gradcheck():
    inputs = draw((2, 5, 2), resets=0.2)
    reset = inputs.pop("reset")
    leaves = [each.double().requires_grad_() for each in inputs.values()]
    assert torch.autograd.gradcheck(lambda *tensors: wkv(*tensors, reset), leaves)
    assert torch.autograd.gradgradcheck(lambda *tensors: wkv(*tensors, reset), leaves)


def test_spans_cover_time_exactly_and_fill_the_gpu():
    rng, capacity = random.Random(0), 132 * 512
    kernel = native.Kernel(None, 8, capacity)
    for _ in range(2000):
        batch, steps, channels = (int(2 ** rng.uniform(0, top)) for top in (9, 33, 13))
        spans, length = kernel.cut(batch, steps, channels)
        assert length % 8 == 0 and (spans - 1) * length < steps <= spans * length
        assert spans == 1 or batch * spans * channels <= capacity
        assert length == 16 or batch * spans * channels > capacity / 3
    assert kernel.cut(128, 150, 512)[0] == 1
