"""Take one turn of `benchmarks.feed`, with the code of any checkout, and print its figures.

It runs as a script, and imports Playfield only from the checkout that it is given. Those without an
`__init__.py`, such as 87a664f, have other names for the same parts.
"""

import json
import os
import pickle
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

SEGMENT_STEPS = 32


class Handle:
    """This handle calls a shard in this process. Replies are pickled, as they are on Ray."""

    def __init__(self, shard: Any) -> None:
        self._shard = shard

    def call(self, method: Any, *args: Any) -> Any:
        """Run a method, which is given as itself or by its name."""
        reply = pickle.dumps(getattr(self._shard, getattr(method, "__name__", method))(*args), 5)
        return SimpleNamespace(result=lambda: pickle.loads(reply))


def fill(shard: Any, frames: np.ndarray, rows: int, package: str) -> None:
    """Fill a shard with these frames (N, T, bytes), over and over."""
    segment = import_module(f"{package}replay.segment").Segment
    compress = import_module(f"{package}replay.frames").compress
    envs, length = frames.shape[:2]
    types: dict[str, type] = {"action": np.int64, "reward": np.float32}
    types |= dict.fromkeys(("first", "terminated", "last"), np.bool_)
    shape = SEGMENT_STEPS, envs
    columns: dict[str, Any] = {name: np.zeros(shape, dtype) for name, dtype in types.items()}
    for start in range(0, rows // envs, SEGMENT_STEPS):
        blocks = [compress(own[start % length :][:SEGMENT_STEPS]) for own in frames]
        shard.add(segment(columns, blocks, np.arange(envs), 0, start, 0))


def idle_worker(job: dict[str, Any], frames: np.ndarray, package: str) -> Any:
    """Return a learner's worker on a full replay, whose learner only returns priorities."""

    def module(new: str, old: str) -> Any:
        return import_module(package + new if package else old)

    specs = module("replay.spec", "replay.spec")
    obs = specs.ObsSpec((specs.View("screen", tuple(job["shape"])),), job["stack"])
    shards = module("replay.prioritized.shard", "replay.prioritized")
    names = "capacity", "stack", "n_step", "gamma", "priority_alpha"
    shard = shards.PrioritizedShard(shards.ReplaySettings(*(job[name] for name in names)), 0)
    fill(shard, frames, job["capacity"], package)
    tables = module("replay.prioritized.table", "replay.client")
    make_reader = tables.PrioritizedReader if package else tables.TableReader
    reader = make_reader([Handle(shard)], 0, job["batch_size"], job["publish_every_updates"])

    device = torch.device(job["device"])
    loss = torch.zeros((), device=device)
    priorities = torch.rand(job["batch_size"], device=device)
    devices = module("learners.core.device", "learners.compute")
    workers = module("learners.core.worker", "learners.trainer")
    if not package:
        idle = SimpleNamespace(update=lambda *_: ({"loss": loss}, priorities))
        return workers.Trainer(idle, devices.Compute(device, "fp32"), reader, obs)
    context = devices.LearnerContext(SimpleNamespace(obs=obs), 0, device)
    settings = {"algo": "rainbow", "capture": "never"}
    config = module("learners.core.config.build", "").build_config(settings)
    learner = module("learners.core.learner", "").Learner(config, torch.nn.Identity(), context)
    learner.learn = lambda *_: {"loss": loss, "priorities": priorities}
    return workers.LearnerWorker(learner, {"train": reader})


def measure(worker: Any, job: dict[str, Any], threads: int) -> tuple[float, float]:
    """Return the samples fed in a second, and in a second of CPU time."""
    torch.set_num_threads(threads)
    updates = job["publish_every_updates"]
    worker.train(updates, 0, False)
    samples = 0
    began, cpu_began = time.monotonic(), time.process_time()
    while time.monotonic() - began < job["seconds"]:
        samples += worker.train(updates, 0, False).updates * job["batch_size"]
    return samples / (time.monotonic() - began), samples / (time.process_time() - cpu_began)


def main() -> None:
    """Read the job from the command line."""
    job = json.loads(sys.argv[1])
    root = Path(job["root"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "playfield").symlink_to(root)
        package = "playfield." if (root / "__init__.py").exists() else ""
        sys.path.insert(0, folder if package else str(root))
        worker = idle_worker(job, np.load(job["frames"]), package)
        rate, _ = measure(worker, job, len(os.sched_getaffinity(0)))
        _, for_one_core = measure(worker, job, 1)
    print(json.dumps([rate, for_one_core]))


if __name__ == "__main__":
    main()
