"""`doctor` finds out what each machine can run, and says how to fix what it cannot."""

import platform
import shutil
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any, NamedTuple

from playfield.cluster.backends.backend import Backend, Resources, this_machine
from playfield.cluster.backends.connection import cluster_address, expected_nodes, open_backend
from playfield.cluster.backends.inline import InlineBackend
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.build import build_config
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.common.errors import PlayfieldError
from playfield.replay.common.handle import Worker

PACKAGES = ("ray", "torch", "numpy", "gymnasium", "ale-py", "vizdoom", "pyarrow", "lz4", "pydantic")
SECONDS = 300
_INSTALL = "run `make setup` in Playfield's folder there"


class Finding(NamedTuple):
    """A finding is the result of one check on one machine."""

    topic: str
    text: str
    fix: str | None = None  # only for a problem


def _versions() -> str:
    found = (f"{name} {version(name).partition('+')[0]}" for name in PACKAGES)
    return ", ".join([f"Python {platform.python_version().rpartition('.')[0]}", *found])


def _machine() -> str:
    machine = this_machine()
    return f"{machine.cpus:g}, with {machine.memory / 1e9:.1f} GB of memory free"


def _gpus() -> str:
    import torch

    from playfield.learners.core.device import gpu_problem

    if shutil.which("nvidia-smi") and (problem := gpu_problem()):
        raise PlayfieldError(problem)
    names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return ", ".join(names) or "none"


def _play(env: str) -> None:
    from playfield.actors.config import EnvConfig
    from playfield.actors.envs.make import probe

    probe(EnvConfig.model_validate({"env": env}))


def _roms() -> str:
    from ale_py import roms

    _play("PongNoFrameskip-v4")
    return f"{len(roms.get_all_rom_ids())} known; Pong plays"


def _vizdoom() -> str:
    _play("doom/basic")
    return "doom/basic plays"


def _wkv() -> str:
    import torch

    from playfield.kernels import native, wkv
    from playfield.kernels.reference import wkv_reference

    devices = ["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"]
    for device in map(torch.device, devices):
        native.make_kernel(device)  # raises where `wkv` would fall back
        decay, first = torch.randn(2, 8).to(device)
        k, v = torch.randn(2, 2, 40, 8).to(device)
        inputs = decay, first, k, v
        if not torch.allclose(wkv(*inputs)[0], wkv_reference(*inputs, None, None)[0], atol=1e-4):
            raise PlayfieldError(f"its result on {device} is wrong")
    return f"built and right on {' and '.join(devices)}"


CHECKS: dict[str, tuple[Callable[[], str], str]] = {
    "versions": (_versions, _INSTALL),
    "cores": (_machine, _INSTALL),
    "GPUs": (_gpus, "do as this says; until then, train with --device cpu"),
    "ROMs": (_roms, "reinstall ale-py, which holds them, and unset ALE_ROMS_DIR"),
    "ViZDoom": (_vizdoom, "reinstall vizdoom; it needs a writable /dev/shm and temporary folder"),
    "WKV": (_wkv, "do as this says; until then the op runs on plain PyTorch, slowly"),
}


class Examiner(Worker):
    """This worker runs the checks on its own machine."""

    def examine(self) -> tuple[str, list[Finding]]:
        """Return the machine's name and its findings."""
        findings = []
        for topic, (check, fix) in CHECKS.items():
            try:
                findings.append(Finding(topic, check()))
            except Exception as error:  # whatever is broken, the other checks still run
                findings.append(Finding(topic, " ".join(str(error).split())[:500], fix))
        return socket.gethostname(), findings


def _examine(backend: Backend) -> dict[str, list[Finding]]:
    calls, reports = {}, {}
    for number, node in enumerate(backend.nodes()):
        claim = Resources(node=node.node, pinned=True)  # which hides no GPU from it
        address = f"{node.address} ({number})" if node.address in calls else node.address
        calls[address] = backend.spawn(f"doctor-{number}", Examiner, claim).call(Examiner.examine)
    for address, call in calls.items():
        try:
            if not backend.wait([call], SECONDS):
                raise PlayfieldError(f"no answer in {SECONDS} s")
            name, findings = call.result()
            reports[f"{name} {address}".strip()] = findings
        except PlayfieldError as error:
            reports[address] = [Finding("worker", str(error), _INSTALL)]
    return reports


def compare_versions(reports: dict[str, list[Finding]]) -> None:
    """Mark nodes that differ from the first, since they may not read its messages or play alike."""
    good = [own for own in reports.values() if own[0].topic == "versions" and not own[0].fix]
    for findings in good[1:]:
        if theirs := sorted(set(good[0][0].text.split(", ")) - set(findings[0].text.split(", "))):
            fix = f"{_INSTALL}: the first node has {', '.join(theirs)}"
            findings[0] = findings[0]._replace(fix=fix)


def doctor(flags: Mapping[str, Any]) -> int:
    """Print every machine's findings, and return 1 if there is a problem."""
    # It reports missing nodes, and does not wait for them.
    config = build_config({"algo": min(ALGORITHMS), "nodes": 1, **flags})
    terminal = Terminal()
    with ExitStack() as stack:
        backend: Backend = InlineBackend()
        if cluster_address(config):
            backend = stack.enter_context(open_backend(config, terminal))
        reports = _examine(backend)
    compare_versions(reports)
    if backend.is_cluster and len(reports) < (expected := expected_nodes()):
        advice = "wait, or see why in /tmp/ray/session_latest/logs/monitor.log on the head"
        reports["cluster"] = [Finding("nodes", f"{len(reports)} of {expected} have joined", advice)]
    for name, findings in reports.items():
        terminal.print(name)
        for topic, text, fix in findings:
            terminal.print(f"  {'PROBLEM' if fix else 'ok':8}{topic}: {text}")
            if fix:
                terminal.print(f"  {'':8}to fix: {fix}")
    problems = sum(bool(each.fix) for findings in reports.values() for each in findings)
    terminal.print(f"{problems} problem(s)" if problems else "No problems")
    return int(problems > 0)
