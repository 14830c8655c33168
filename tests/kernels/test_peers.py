"""What the benchmarks time beside `wkv` must compute the same."""

import pytest

from playfield.benchmarks import wkv_peers
from playfield.kernels import build


@pytest.mark.parametrize("peer", [wkv_peers.pytorch_loop, wkv_peers.Serial.apply])
def test_a_peer_agrees_with_the_op(peer):
    problem = wkv_peers.draw((3, 50, 7), "cpu")
    results = (wkv_peers.both_passes(each, problem) for each in (peer, wkv_peers.ours))
    assert wkv_peers.error(*results) < 1e-5


@pytest.mark.skipif(not build.find_nvcc(), reason="needs nvcc")
def test_the_serial_kernel_compiles():
    assert build.build(build.cuda_compiler((9, 0)), wkv_peers.SERIAL_SOURCE).stat().st_size
