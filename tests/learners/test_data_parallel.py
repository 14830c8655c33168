"""Two learners over gloo, against one on the joined batch."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from playfield.learners.core import factories
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.core.device import LearnerContext, set_up
from playfield.replay.common.errors import LearnerError, WorkerLostError


def together(job, *columns):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(job, *columns))


def make_teams(file=None):
    teams = [DataParallel(rank, 2) for rank in range(2)]
    rendezvous = str(file) if file else ("127.0.0.1", teams[0].open("127.0.0.1"))
    together(
        lambda parallel: parallel.join(rendezvous, "127.0.0.1", torch.device("cpu"), 30), teams
    )
    return teams


def test_two_learners_update_as_one_does_on_the_joined_batch(case, tmp_path):
    # With a large epsilon, a step is in proportion to the gradient, so a wrong scale would show.
    config = case.configure(adam_epsilon=1, learning_rate=0.05)
    alone = LearnerContext(case.spec, 0, precision=set_up("cpu", "fp32", 1))
    one, *two = (
        factories.make_learner(config, replace(alone, parallel=parallel))
        for parallel in (DataParallel(), *make_teams(tmp_path / "store"))
    )
    rng, start = np.random.default_rng(0), one.weights()
    for turn in range(4):
        if turn == 2:
            for learner in (one, *two):
                learner.begin_phase("controller")
        batch = case.make_batch(rng)
        halves = [
            {name: x.chunk(2, case.axis)[rank] for name, x in batch.items()} for rank in range(2)
        ]
        metrics = one.learn(batch, 0.5)
        priorities = metrics.pop("priorities", None)
        results = together(lambda learner, half: learner.learn(half, 0.5), two, halves)
        for name, value in metrics.items():
            mean = sum(float(own[name]) for own in results) / 2
            assert mean == pytest.approx(float(value), 1e-3, 1e-5), name
        if priorities is not None:
            torch.testing.assert_close(
                torch.cat([own["priorities"] for own in results]), priorities
            )
    expected, first, second = (each.weights() | each.state_dict() for each in (one, *two))
    np.testing.assert_equal(first, second)
    for name, array in expected.items():
        np.testing.assert_allclose(first[name], array, rtol=1e-3, atol=2e-6, err_msg=name)
    assert sum(np.abs(expected[name] - old).max() > 1e-4 for name, old in start.items()) > 5


def test_a_gradient_that_one_learner_lacks_counts_as_zero(tmp_path):
    def averaged(parallel):
        both, first_only, neither = (torch.ones(2, requires_grad=True) for _ in range(3))
        loss = both.sum() * (1 + parallel.rank) + (0 if parallel.rank else first_only.sum())
        loss.backward()
        parallel.average_gradients([both, first_only, neither])
        return both.grad.tolist(), first_only.grad.tolist(), neither.grad

    results = together(averaged, make_teams(tmp_path / "store"))
    assert results == [([1.5, 1.5], [0.5, 0.5], None)] * 2


def test_learners_listen_only_on_the_address_given_and_notice_a_loss():
    teams = make_teams()
    listening = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert len(listening) >= 3 and {each.laddr.ip for each in listening} == {"127.0.0.1"}
    teams.pop()
    with pytest.raises(WorkerLostError, match="lost another learner"):
        teams[0].mean(torch.ones(1))


def test_learners_whose_weights_differ_all_refuse_to_go_on(tmp_path):
    teams = make_teams(tmp_path / "store")

    def refusal(parallel, nudge):
        try:
            parallel.check_in_step([torch.ones(3, 4), torch.arange(5.0) + nudge])
        except LearnerError as error:
            return str(error)

    assert together(refusal, teams, [0, 0]) == [None, None]
    for message in together(refusal, teams, [0, 1e-3]):
        assert "weights differ" in message
    assert refusal(DataParallel(), 1e-3) is None


@pytest.fixture
def nccl(monkeypatch):
    """A stand-in for NCCL, whose next message fails with its `error`."""

    class Group:
        Options, error = SimpleNamespace, None

        def __init__(self, *_):
            pass

        def allreduce(self, *_):
            if Group.error:
                raise Group.error
            return SimpleNamespace(wait=lambda: None)

    ones = torch.ones
    monkeypatch.setattr(torch, "ones", lambda size, device=None: ones(size))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Group, raising=False)
    monkeypatch.setattr(os, "environ", {})
    return Group


def join_on_gpu(tmp_path, address="127.0.0.1"):
    parallel = DataParallel(0, 2)
    parallel.join(str(tmp_path / "store"), address, torch.device("cuda"), 30)
    return parallel


def test_nccl_connects_when_the_learners_join(nccl, tmp_path):
    nccl.error = RuntimeError("ncclSystemError: failed.\nLast error:\nNo route to host")
    with pytest.raises(LearnerError, match=r"cannot connect.*Last error: No route.*NCCL_DEBUG"):
        join_on_gpu(tmp_path)


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("ncclRemoteError: A call failed", WorkerLostError, "lost another learner"),
        ("ncclUnhandledCudaError:\n'out of memory'", LearnerError, "NCCL: .* 'out of memory'"),
    ],
)
def test_only_a_lost_peer_is_reported_as_one(nccl, tmp_path, text, kind, message):
    parallel = join_on_gpu(tmp_path)
    nccl.error = RuntimeError(text)
    with pytest.raises(kind, match=message):
        parallel.mean(torch.ones(1))


@pytest.mark.parametrize(
    ("address", "chosen", "expected"),
    [
        ("192.0.2.7", None, "=eth1"),
        ("192.0.2.8", None, "=eth1"),
        ("192.0.2.7", "ib", "ib"),
        ("192.0.2.9", None, None),
        ("127.0.0.1", "ib", "=lo"),
    ],
)
def test_nccl_takes_the_interface_of_the_nodes_address(
    nccl, monkeypatch, tmp_path, address, chosen, expected
):
    owners = {"eth0": "198.51.100.1", "eth1": "192.0.2.7", "eth1:0": "192.0.2.8"}
    interfaces = {name: [SimpleNamespace(address=own)] for name, own in owners.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    if chosen:
        os.environ["NCCL_SOCKET_IFNAME"] = chosen
    join_on_gpu(tmp_path, address)
    assert os.environ.get("NCCL_SOCKET_IFNAME") == expected
