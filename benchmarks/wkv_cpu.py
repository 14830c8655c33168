"""Time WKV on the CPU, beside a PyTorch time loop and beside streaming the same bytes.

Each timing is of the forward and the backward pass, in fp32. About two minutes on two cores.
"""

import sys
from functools import partial

import torch

from playfield.benchmarks import wkv_peers as peers
from playfield.benchmarks.common import machine, verdict


def measure(shape: peers.Shape) -> bool:
    """Print the op's error and speed on one shape, and tell whether the targets are met."""
    problem = peers.draw(shape, "cpu")
    ours, loop = (partial(peers.both_passes, f, problem) for f in (peers.ours, peers.pytorch_loop))
    exact = peers.both_passes(peers.pytorch_loop, [each.double() for each in problem])
    met = [verdict(f"{shape} error, in millionths", 1e6 * peers.error(ours(), exact), 10, True)]
    ms = peers.time_in_turns(
        {"ours": ours, "loop": loop, "stream": peers.stream_bytes(problem)}, 0.5
    )
    print(shape, ", ".join(f"{name} {each:,.2f} ms" for name, each in ms.items()))
    met.append(verdict(f"{shape} speed over the loop", ms["loop"] / ms["ours"], 12))
    if shape != peers.SHAPES[0]:
        met.append(verdict(f"{shape} time over streaming", ms["ours"] / ms["stream"], 5, True))
    return all(met)


def main() -> int:
    """Measure each shape, and return 1 if a target is missed."""
    print(f"{machine()}, {torch.get_num_threads()} threads")
    met = [measure(shape) for shape in peers.SHAPES]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
