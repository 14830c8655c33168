"""Ray shows a worker only its own GPU, but NCCL must see a peer's to check how it can reach it."""

import os
from collections.abc import Callable

import ray
from ray._private.worker import global_worker

from playfield.cluster.backends.backend import AnyWorker


def build_seeing_all_gpus(build: Callable[[], AnyWorker]) -> AnyWorker:
    """Show this process all of its node's GPUs, and then build the worker. Its own comes first, so
    `cuda` still means that one, and the others get no context."""
    own = [str(each) for each in ray.get_gpu_ids()]
    # The node's Ray may itself have been given only some of the machine's GPUs.
    allowed = global_worker.original_visible_accelerator_ids.get("GPU")
    here = ray.get_runtime_context().get_node_id()
    (count,) = (int(node["Resources"]["GPU"]) for node in ray.nodes() if node["NodeID"] == here)
    on_node = allowed[:count] if allowed else map(str, range(count))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys([*own, *on_node]))
    return build()
