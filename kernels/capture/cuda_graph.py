"""On a GPU, a tape becomes a CUDA graph, which the driver launches whole."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from .recording import Recording


class CudaGraph:
    """A graph reads and writes fixed addresses, so a call's own tensors are copied in and out."""

    def __init__(self, recording: Recording, device: torch.device) -> None:
        tape = recording.tape
        end = len(tape.inputs) - len(recording.sources)
        self._kept = slice(end - len(recording.kept), end)
        self._own = [each.detach().clone() for each in recording.examples]
        self._graph = torch.cuda.CUDAGraph()
        generators = {each: each.clone_state() for each in recording.generators}
        stream = torch.cuda.Stream(device)
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(device)
        try:
            with torch.cuda.stream(stream):
                # cuDNN and cuBLAS set themselves up for each thread and stream, at first use.
                with _refusing_to_wait():
                    tape.run(self._inputs([each.clone() for each in recording.kept]))
                for generator, state in generators.items():
                    generator.set_state(state.get_state())
                    self._graph.register_generator_state(generator)
                stream.synchronize()
                # Other threads go on copying batches to the device meanwhile.
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._outputs = tape.run(self._inputs(recording.kept))
                finally:
                    self._graph.capture_end()
        except BaseException:
            # After a failed capture, the allocator would put off freeing memory for good, and a
            # generator would refuse to draw outside a graph.
            with suppress(RuntimeError):  # torch has ended it already
                torch._C._cuda_endAllocateToPool(stream.device_index, pool)
            for generator, state in generators.items():
                generator.graphsafe_set_state(state)
            raise
        finally:
            torch.cuda.synchronize(device)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        """Queue a replay, and return its outputs without waiting for it."""
        fresh = [*inputs[: self._kept.start], *inputs[self._kept.stop :]]
        for own, tensor in zip(self._own, fresh, strict=True):
            own.copy_(tensor.detach())
        self._graph.replay()
        return [each.clone() for each in self._outputs]

    def _inputs(self, kept: list[Tensor]) -> list[Tensor]:
        return [*self._own[: self._kept.start], *kept, *self._own[self._kept.start :]]


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """An operator that waits for the GPU would break a capture, so it is better found before."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
