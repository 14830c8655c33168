"""A saved run's agent is written to one ONNX file, for `export onnx`."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import playfield
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.settings import Mark
from playfield.cluster.backends.host_process import keeping_torch_state
from playfield.cluster.run.saved import open_run, remarks_on_saved
from playfield.cluster.terminal import Terminal
from playfield.learners.core.checkpoint import Checkpoint
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError, PluginError, describe
from playfield.replay.common.files import check_output_file, write_atomically
from playfield.replay.common.stores import is_uri
from playfield.replay.common.text import without_secrets

_INSTALL = "pip install onnx onnxscript onnxruntime"
_PATH = re.compile(r"^[/~.]|\.(cfg|py)\b", re.IGNORECASE)  # and not an id such as ALE/Pong-v5


def export_run(
    place: str, name: str, target: str, greedy: bool, changes: Mapping[str, Any], terminal: Terminal
) -> Path:
    """Write a checkpoint's agent to the file `target`, with these `changes` to how it plays."""
    out = _checked_out(target)
    if not all(map(find_spec, ("onnx", "onnx_ir", "onnxscript"))):
        raise InputError(f"an ONNX export needs Playfield's `onnx` extra; run `{_INSTALL}`")
    checkpoint, config = open_run(place, name, changes, learner=True)
    from playfield.actors.export import graph
    from playfield.actors.export.check import check
    from playfield.actors.export.step import PolicyStep
    from playfield.cluster.tasks.load import load_runner

    with keeping_torch_state():
        runner = load_runner(checkpoint, config, "cpu", seed=0)
        spec = runner.policy.context.spec
        terminal.print(*remarks_on_saved(checkpoint, config, spec))
        terminal.print(
            ", ".join(filter(None, [f"Exporting {checkpoint.path}", config.play_summary()]))
        )
        with _explaining_failure(type(runner.policy).__name__):
            step = PolicyStep(runner.policy, greedy)
            model = graph.trace(step)
            compared = (
                check(graph.serialize(model), step, runner) if find_spec("onnxruntime") else 0
            )
    graph.drop_draws(model)
    facts = _facts(checkpoint, config, spec) | {"greedy": greedy}
    facts["state"] = graph.state_inputs(model)
    model.metadata_props.update({key: json.dumps(value) for key, value in facts.items()})
    data = graph.serialize(model)
    write_atomically(out, data)

    terminal.print(
        f"Wrote {out}, {len(data) / 1e6:,.2f} MB",
        f"Inputs: {', '.join(str(value.name) for value in model.graph.inputs)}",
        f"Outputs: {', '.join(str(value.name) for value in model.graph.outputs)}",
        _remark_on_draws(graph.is_random(model), greedy),
        f"It matched the agent on {compared} frames under ONNX Runtime"
        if compared
        else "It has not been checked against the agent, since onnxruntime is not installed",
    )
    return out


def _checked_out(target: str) -> Path:
    if is_uri(target):
        raise InputError(f"out = {target}: an export is written to a local file")
    out = Path(target)
    check_output_file("out", out, ".onnx", "an .onnx")
    if not os.access(out.parent, os.W_OK):
        raise InputError(f"cannot make {out}: {out.parent} is not a writable folder")
    return out


@contextmanager
def _explaining_failure(policy: str) -> Iterator[None]:
    from playfield.actors.export.draws import UnexportableError

    try:
        yield
    except InputError:
        raise
    except Exception as error:
        is_explained = isinstance(error, UnexportableError)
        reason = str(error) if is_explained else f"it fails with {describe(error)}"
        raise PluginError(f"{policy} cannot be exported, since {reason}") from error


def _remark_on_draws(is_random: bool, greedy: bool) -> str:
    if not is_random:
        return "It draws no random numbers"
    if greedy:
        return "It still draws random numbers, since --greedy covers only epsilon_greedy and sample"
    return "It draws random numbers as `eval` does; with --greedy it always takes the best action"


def _facts(checkpoint: Checkpoint, config: Config, spec: EnvSpec) -> dict[str, Any]:
    """Return what the file says about its agent. It is made to be sent to other people."""
    protocol = spec.stored_protocol()
    if "env_kwargs" in protocol:  # any of their values may be a password
        protocol["env_kwargs"] = sorted(config.keywords)
    facts = {
        "playfield_version": playfield.__version__,
        "algo": config.algo,
        "env": config.env,
        "protocol": protocol,
        "env_settings": spec.settings,
        "action_names": list(spec.action_names),
        "checkpoint": checkpoint.path.name,
        "env_steps": checkpoint.manifest.counters.env_steps,
        "play": config.model_dump(mode="json", include=set(config.marked(Mark.PLAY))),
    }
    return dict(_shareable(facts))


def _shareable(value: Any) -> Any:
    """Return the value with no secret in any URI, and with each path cut down to its last name."""
    if isinstance(value, dict):
        return {key: _shareable(each) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    text = without_secrets(value)
    return Path(text).name if _PATH.search(text) else text
