"""torch's exporter turns a policy's step into an ONNX graph, which is then tidied for its user."""

import io
import logging
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    CommonSubexpressionEliminationPass,
    RemoveUnusedNodesPass,
)
from onnxscript import opset18
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from playfield.actors.export.draws import UnexportableError
from playfield.actors.export.step import DRAW, NEXT_STATE, STATE, PolicyStep, obs_names
from playfield.replay.common.errors import describe, is_installed

OPSET = 18  # the oldest that torch writes without converting, and so the most widely read
MAX_WEIGHT_BYTES = 2_000_000_000  # protobuf ends at 2 GiB, and the graph needs room too
_BATCH = "batch"
_FIXED_BATCH = "it works for one batch size only, as a Python loop over the envs does"
_RANDOM_OPS = ("Random", "Multinomial", "Bernoulli")


def trace(step: PolicyStep) -> ir.Model:
    """Return the step's graph for any batch size, with only the inputs that it reads."""
    size = sum(tensor.nbytes for tensor in step.network.state_dict().values())
    if size > MAX_WEIGHT_BYTES:
        raise UnexportableError(f"it has {size / 1e9:.1f} GB of weights, and a file holds 2 GB")
    example = list(step.example().values())
    with _silence(), torch.no_grad():
        output_names = list(step(example))
        try:
            program = torch.onnx.export(
                step.eval(),
                (example,),
                dynamic_shapes=([{0: _BATCH} for _ in example],),
                opset_version=OPSET,
                custom_translation_table={torch.ops.prims.signbit.default: _signbit},
                dynamo=True,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            # `act` and `outputs` each ran the network. The two passes are merged first, since
            # optimizing gives each its own copy of some weights.
            CommonSubexpressionEliminationPass()(program.model)
            program.optimize()
        except torch.onnx.OnnxExporterError as error:
            raise UnexportableError(_reason(error)) from error
    model: ir.Model = program.model
    # Where a batch of any size fails, the exporter tries again with the example's size.
    if any(value.shape is None or value.shape.is_static(0) for value in model.graph.inputs):
        raise UnexportableError(_FIXED_BATCH)
    _name(model.graph, step.input_names, output_names)
    _drop_unread(model, obs_names(step.policy.context.spec.obs).values())
    _drop_notes(model)
    return model


def drop_draws(model: ir.Model) -> None:
    """Remove the outputs that show the graph's random numbers, which only the check needs."""
    _keep_outputs(model, [each for each in model.graph.outputs if not _is(DRAW, each)])


def is_random(model: ir.Model) -> bool:
    """Tell whether the graph draws random numbers."""
    return any(node.op_type.startswith(_RANDOM_OPS) for node in model.graph.all_nodes())


def state_inputs(model: ir.Model) -> dict[str, dict[str, object]]:
    """Return the NumPy dtype of each state input, and its shape after the batch axis."""
    described: dict[str, dict[str, object]] = {}
    for value in model.graph.inputs:
        assert value.name and value.shape is not None and value.dtype is not None
        if _is(STATE, value):
            described[value.name] = {"shape": value.shape[1:], "dtype": value.dtype.numpy().name}
    return described


def serialize(model: ir.Model) -> bytes:
    """Return the bytes of an .onnx file that holds the weights too."""
    data: bytes = ir.to_proto(model).SerializeToString()
    return data


def _signbit(x: Any) -> Any:
    """The exporter lacks this part of `copysign`, with which the encoder squashes vectors."""
    zero: Any = opset18.Constant(value_int=0)
    return opset18.Less(x, opset18.CastLike(zero, x))


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter warns about its own internals, and prints a whole graph when it fails."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)


def _reason(error: BaseException) -> str:
    """Say in one line why the exporter failed. Its own messages fill a screen."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, UnexportableError):
        return str(error)
    if "inferred a static shape" in str(error):
        return _FIXED_BATCH
    text = describe(error)
    place = re.search(r" \(([^(]*), line \d+\)$", text)
    where = place[0] if place and not is_installed(place[1]) else ""
    if isinstance(error, GuardOnDataDependentSymNode) or ".numpy()" in text:
        return f"it reads a tensor's values in Python{where}"
    first_line = text[: place.start() if place else None].partition("\n")[0]
    return f"torch's exporter fails on it with {first_line[:200]}{where}"


def _name(graph: ir.Graph, input_names: list[str], output_names: list[str]) -> None:
    """Name the inputs and outputs. A value inside may have one of their names, such as `mean`."""
    names = [*input_names, *output_names]
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name in names:
                value.name = f"inner.{value.name}"
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name


def _drop_unread(model: ir.Model, always: Collection[str]) -> None:
    """Remove the inputs on which nothing depends, and the state that is written but never read."""
    graph = model.graph
    for node in graph:  # an input is not needed just to tell the batch size
        is_batch_size = node.op_type == "Shape" and node.attributes.get_int("end") == 1
        if is_batch_size and node.inputs[0] in graph.inputs:
            node.replace_input_with(0, graph.inputs[0])

    by_name = {value.name: value for value in graph.outputs}
    pending = [value for value in graph.outputs if not _is(NEXT_STATE, value)]
    needed: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value in needed:
            continue
        needed.add(value)
        if producer := value.producer():
            pending += _read_by(producer)
        elif value.is_graph_input() and _is(STATE, value):
            pending.append(by_name[NEXT_STATE + str(value.name).removeprefix(STATE)])

    read = [value for value in graph.inputs if value in needed or value.name in always]
    unread_state = {f"next_{value.name}" for value in graph.inputs if value not in read}
    _keep_outputs(model, [value for value in graph.outputs if value.name not in unread_state])
    graph.inputs[:] = read


def _read_by(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and those of the nodes in its branches or its loop."""
    nodes = [node]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            nodes += attribute.as_graph().all_nodes()
    return [value for each in nodes for value in each.inputs if value is not None]


def _keep_outputs(model: ir.Model, outputs: list[ir.Value]) -> None:
    model.graph.outputs[:] = outputs
    RemoveUnusedNodesPass()(model)


def _drop_notes(model: ir.Model) -> None:
    """The exporter notes a stack trace on each node, with this machine's paths in it."""
    ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
        value.metadata_props.clear()


def _is(prefix: str, value: ir.Value) -> bool:
    return str(value.name).startswith(prefix)
