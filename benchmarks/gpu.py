"""Check and time all that uses a GPU: the WKV op and each learner. Needs no Ray.

With `fla-core` installed, flash-linear-attention's RWKV-4 kernel is timed too.
"""

import argparse
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from playfield.actors.envs.interfaces import EnvSpec
from playfield.benchmarks import wkv_peers as peers
from playfield.benchmarks.common import verdict
from playfield.kernels import native
from playfield.learners.core.config.build import build_config
from playfield.learners.core.config.composed import Config
from playfield.learners.core.device import LearnerContext, set_up
from playfield.learners.core.factories import make_learner
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.spec import ObsSpec, View

ATARI = EnvSpec(ObsSpec((View("screen", (1, 84, 84)),), 4), 6, True, {})
DOOM = EnvSpec(ObsSpec((View("screen", (1, 84, 84)), View("variables", (7,))), 1), 4, False, {})
OVER_SERIAL = 1, 1, 3, 20  # for each of the shapes
MILLIONTHS = {torch.float32: 20, torch.float16: 500, torch.bfloat16: 4000}


def check_wkv(device: str, shape: peers.Shape) -> bool:
    """Tell whether the op is accurate and repeatable on this shape, in each precision."""
    met = []
    for dtype, bound in MILLIONTHS.items():
        problem = peers.draw(shape, device, dtype)
        first, again = (peers.both_passes(peers.ours, problem) for _ in range(2))
        exact = peers.both_passes(peers.pytorch_loop, [each.double() for each in problem])
        error = 1e6 * peers.error(first, exact)
        met.append(verdict(f"wkv {shape} {dtype} error, in millionths", error, bound, at_most=True))
        met.append(verdict("  difference between two runs", peers.error(first, again), 0, True))
    return all(met)


def check_offsets(device: str) -> bool:
    """Tell whether the last sequence of a batch of over 2^31 elements equals itself run alone."""
    if device == "cpu" or torch.cuda.mem_get_info()[0] < 36e9:
        print("wkv on over 2^31 elements: not run; it needs 36 GB on a GPU")
        return True
    problem = peers.draw((2050, 1024, 1024), device, torch.bfloat16)
    y, _, _, grad_k, grad_v = peers.both_passes(peers.ours, problem)
    alone = peers.both_passes(peers.ours, problem[:2] + [each[-1:].float() for each in problem[2:]])
    error = 1e6 * peers.error((y[-1:], grad_k[-1:], grad_v[-1:]), (alone[0], *alone[3:]))
    return verdict("wkv on over 2^31 elements", error, MILLIONTHS[torch.bfloat16], at_most=True)


def _replayed(job: Callable[[], object]) -> Callable[[], object]:
    """Return the same launches as a CUDA graph's replay, which leaves out the time of Python."""
    job()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job()
    return graph.replay


def race(device: str, shape: peers.Shape, name: str, peer: peers.Wkv, target: float) -> bool:
    """Time the op beside a peer, and tell whether the speed-up meets its target."""
    problem = peers.draw(shape, device)
    ours, theirs = (partial(peers.both_passes, each, problem) for each in (peers.ours, peer))
    print(f"wkv {shape} beside {name}, which differs by {peers.error(theirs(), ours()):.1e}")
    met = []
    for mode, prepare in _modes(device).items():
        ms = peers.time_in_turns({"ours": prepare(ours), name: prepare(theirs)}, 0.1)
        times = f"  {mode}: {ms['ours']:,.3f} and {ms[name]:,.3f} ms; speed-up"
        met.append(verdict(times, ms[name] / ms["ours"], target))
    return all(met)


def bandwidth(device: str, shape: peers.Shape) -> bool:
    """Tell whether the op moves its eight arrays at least half as fast as a large copy does."""
    source, target = torch.randn(2, 2**27, device=device)
    full, half = (peers.draw(shape, device, dtype) for dtype in (torch.float32, torch.bfloat16))
    met = []
    for mode, prepare in _modes(device).items():
        jobs = {"copy": lambda: target.copy_(source)} | {
            name: prepare(partial(peers.both_passes, peers.ours, problem))
            for name, problem in (("fp32", full), ("bf16", half))
        }
        ms = peers.time_in_turns(jobs, 0.1)
        ours = 8 * full[2].nbytes / ms["fp32"] / 1e6
        copy = 2 * source.nbytes / ms["copy"] / 1e6
        print(f"wkv {shape} {mode}: {ms['fp32']:,.3f} ms, and {ms['bf16']:,.3f} in bf16")
        met.append(verdict(f"  {ours:,.0f} GB/s over the copy's {copy:,.0f}", ours / copy, 0.5))
    return all(met)


def _modes(device: str) -> dict[str, Callable[[Callable[[], object]], Callable[[], object]]]:
    if device == "cuda":
        return {"eager": lambda job: job, "in a graph": _replayed}
    return {"eager": lambda job: job}


def _frames(*sizes: int) -> Tensor:
    return torch.randint(256, (*sizes, ATARI.obs.stack, ATARI.obs.frame_bytes), dtype=torch.uint8)


def _rainbow_batch(settings: dict[str, int]) -> dict[str, Tensor]:
    size = settings["batch_size"]
    batch = {"action": torch.randint(6, (size,)), "obs": _frames(size), "next_obs": _frames(size)}
    return batch | {name: torch.rand(size) for name in ("reward", "discount", "probability")}


def _a2c_batch(settings: dict[str, int]) -> dict[str, Tensor]:
    size = settings["rollout_steps"], settings["rollouts_per_update"] * settings["envs_per_actor"]
    return {
        "action": torch.randint(6, size),
        "obs": _frames(size[0] + 1, size[1]),
        "log_prob": torch.full(size, 1 / 6).log(),
        "reward": torch.rand(size),
        "discount": 0.99 * (torch.rand(size) >= 0.05),
        "mask": torch.rand(size) < 0.95,
    }


def _window_batch(settings: dict[str, int]) -> dict[str, Tensor]:
    size = settings["batch_size"], settings["window_steps"]
    frames = size[0], size[1] + ATARI.obs.stack - 1, ATARI.obs.frame_bytes
    return {
        "frames": torch.randint(256, frames, dtype=torch.uint8),
        "action": torch.randint(6, size),
        "return_to_go": 10 * torch.randn(size),
        "timestep": torch.randint(3000, size),
        "mask": torch.rand(size) < 0.95,
    }


def _group_batch(settings: dict[str, int]) -> dict[str, Tensor]:
    size = settings["groups_per_update"], settings["group_steps"]
    ahead = 20
    return {
        "obs": _frames(*size),
        "next_obs": _frames(*size),
        "action": torch.randint(6, size),
        "rewards": torch.rand(*size, ahead) / ahead,
        "reach": torch.full(size, ahead),
        "not_terminated": torch.rand(size) < 0.95,
        "mask": torch.ones(size, dtype=torch.bool),
    }


def _stream_batch(settings: dict[str, int]) -> dict[str, Tensor]:
    size = settings["window_steps"], settings["streams"]
    obs = torch.randint(256, (size[0] + 1, size[1], 1, DOOM.obs.frame_bytes), dtype=torch.uint8)
    obs[..., -28:] = torch.randint(3, (*obs.shape[:3], 7)).float().view(torch.uint8)
    first = torch.rand(size[0] + 1, size[1]) < 0.05
    return {
        "obs": obs,
        "action": torch.randint(4, size),
        "is_first": first[:-1],
        "mask": ~first[1:],
    }


# How to make a batch, and the settings that take randomness out of an update.
LEARNERS: dict[str, tuple[Callable[[dict[str, int]], dict[str, Tensor]], dict[str, float]]] = {
    "rainbow": (_rainbow_batch, {"noisy": False}),
    "a2c": (_a2c_batch, {}),
    "dt-rwkv": (_window_batch, {"dropout": 0}),
    "styles": (_group_batch, {"steps": 4}),  # two updates of each stage
    "curiosity": (_stream_batch, {"model_learning_rate": 1e-5}),  # its controller is A2C
}
FROM_DATASET = {
    "dt-rwkv": {"longest_steps": 3000, "return_unit": 1, "target_return": 20},
    "styles": {"return_unit": 1},
}


def _updater(config: Config, device: str, precision: str) -> Callable[[], Tensor]:
    """Return a function that runs one update, always on the same batch, and returns its loss."""
    torch.manual_seed(0)
    make_batch, _ = LEARNERS[config.algo]
    batch = {name: each.to(device) for name, each in make_batch(config.model_dump()).items()}
    precision = set_up(device, precision, torch.get_num_threads())
    spec = DOOM if config.is_doom else ATARI
    learner = make_learner(config, LearnerContext(spec, 0, torch.device(device), precision))
    return lambda: torch.as_tensor(learner.learn(batch, 0)["loss"])


def check_learner(device: str, algo: str, preset: str) -> bool:
    """Time a learner's update, and tell whether its first losses follow the CPU's in fp32."""
    settings = {"algo": algo, "preset": preset, **FROM_DATASET.get(algo, {})}
    steady = build_config(settings | {"learning_rate": 1e-5} | LEARNERS[algo][1])
    updaters = _updater(steady, device, "auto"), _updater(steady, "cpu", "fp32")
    actual, expected = (torch.stack([update() for _ in range(4)]) for update in updaters)
    update = _updater(build_config(settings), device, "auto")
    ms = peers.time_in_turns({"update": update}, 0.3)["update"]
    print(f"{algo} {preset}: {ms:.2f} ms an update")
    error = 100 * peers.error((actual,), (expected,))
    return verdict("  losses' difference from the CPU's, in percent", error, 3, at_most=True)


def main() -> int:
    """Run every part, and return 1 if any fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda",
        help="cpu tries out this script, on smaller problems",
    )
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if native.kernel_for(torch.empty(0, device=device).device) is None:
        return 1  # it has said why
    print(
        torch.cuda.get_device_name() if device == "cuda" else "CPU", "with torch", torch.__version__
    )
    shapes = [(b, t if device == "cuda" else t // 30, c) for b, t, c in peers.SHAPES]
    presets = ("quick", "cluster") if device == "cuda" else ("quick",)
    parts = [partial(check_wkv, device, shape) for shape in shapes]
    parts.append(partial(check_offsets, device))
    for shape, target in zip(shapes, OVER_SERIAL, strict=True):
        parts.append(partial(race, device, shape, "the serial kernel", peers.Serial.apply, target))
    parts += [partial(bandwidth, device, shape) for shape in shapes[1:]]
    parts += [partial(check_learner, device, algo, each) for algo in ALGORITHMS for each in presets]
    if device == "cuda" and importlib.util.find_spec("fla"):
        peer = "flash-linear-attention", peers.flash_linear_attention
        parts += [partial(race, device, shape, *peer, 1) for shape in shapes]
    else:
        print("flash-linear-attention is left out: it needs a GPU and `pip install fla-core`")
    failed = 0
    for part in parts:
        try:
            if not part():
                failed += 1
        except Exception:  # time on a GPU is dear, so the other parts still run
            traceback.print_exc()
            failed += 1
    print(f"{len(parts) - failed} of {len(parts)} parts passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
