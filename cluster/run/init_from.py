"""The run that `--init-from` names is read here, as data: none of its code or its env is run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from playfield.actors.envs.atari.vector import game_of
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.settings import Mark
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.checkpoint import Checkpoint
from playfield.learners.core.config.composed import Config
from playfield.learners.core.factories import make_network
from playfield.learners.core.initial_weights import (
    InitialWeights,
    fitting_weights,
    outline,
    share_kept,
)
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import is_uri
from playfield.replay.common.text import without_secrets
from playfield.replay.datasets.parts import Entry

if TYPE_CHECKING:
    from torch import nn


def initial_weights(config: Config, spec: EnvSpec) -> InitialWeights | None:
    """Return what the run takes of the run that it starts from, if there is one."""
    place = config.init_from
    if place is None:
        return None
    try:
        checkpoint = _checkpoint_at(place)
        if config.lacks_dataset:  # a stand-in shows before the wait whether the first layer fits
            episode = Entry(1, total_reward=1, score=1, terminated=True, first_group=0, groups=1)
            config = config.model_copy(update=config.fitted_to([episode]))
        return _take(checkpoint, config, spec)
    except InputError as error:
        raise InputError(f"init_from = {without_secrets(place)}: {error}") from error


def _checkpoint_at(place: str) -> Checkpoint:
    """The place is a run, or `RUN/checkpoints/NAME`."""
    path, mark, options = place.partition("?") if is_uri(place) else (place, "", "")
    run, found, name = path.rstrip("/").rpartition("/checkpoints/")
    is_checkpoint = found and (name in ("best", "latest") or name.partition("-")[0].isdecimal())
    if is_checkpoint and "/" not in name:
        return RunFolder.to_read(run + mark + options, learner=True).checkpoint(name)
    return RunFolder.to_read(place, learner=True).checkpoint()


def _take(checkpoint: Checkpoint, config: Config, spec: EnvSpec) -> InitialWeights:
    theirs = checkpoint.manifest.config
    network = make_network(config, spec, seed=0)
    kept = fitting_weights(network, checkpoint.read("weights"))
    differences = _differences(theirs, config, spec)
    if not _keeps_first_layer(network, kept):
        raise InputError(
            "its first layer does not fit this run's network, so the others would be of no use; "
            f"it has {differences or 'another network'}"
        )
    trained = [name for name, _ in network.named_parameters()]
    old = outline((name for name in trained if name in kept), trained)
    new = outline((name for name in trained if name not in kept), trained)
    counters = checkpoint.manifest.counters
    remarks = [
        f"Starting from checkpoint {checkpoint.path.name} of {theirs.get('algo')} on "
        f"{theirs.get('env')}, saved at {counters.env_steps:,} steps and {counters.updates:,} "
        "updates",
        f"Kept {share_kept(network, kept):.1%} of the weights: {', '.join(old)}",
    ]
    if new:
        reason = f"; that run has {differences}" if differences else ""
        remarks.append(f"New, since that run has none that fit: {', '.join(new)}{reason}")
    state = (
        checkpoint.read("learner") if _has_same_learner(str(theirs.get("algo")), config) else None
    )
    is_same_env = _game(str(theirs.get("env"))) == _game(config.env)
    lines = tuple(map(without_secrets, remarks))
    return InitialWeights(kept, state, is_same_env, counters.updates, lines)


def _has_same_learner(algo: str, config: Config) -> bool:
    """`ppo` and `a2c`, for one, differ only in their presets."""
    return algo == config.algo or (algo in ALGORITHMS and ALGORITHMS[algo].Config is type(config))


def _keeps_first_layer(network: "nn.Module", kept: Mapping[str, object]) -> bool:
    """A network of the user's own need have no Encoder, and then any layer will do."""
    from playfield.learners.nets.encoder import Encoder

    encoders = [each for each in network.modules() if isinstance(each, Encoder)]
    towers = [tower for encoder in encoders for tower in encoder.input_towers().values()]
    first_layers = {id(next(tower.parameters(), None)) for tower in towers} - {id(None)}
    return any(
        name in kept and (id(parameter) in first_layers or not first_layers)
        for name, parameter in network.named_parameters()
    )


def _differences(theirs: Mapping[str, Any], config: Config, spec: EnvSpec) -> str:
    """Name the other run's settings that may have given it another network."""
    ours = dict(config) | spec.settings
    names = "algo", "env", "grayscale", "frame_size", *config.marked(Mark.INHERITED)
    differing = [name for name in names if theirs.get(name) not in (None, ours[name])]
    return ", ".join(f"{name} = {theirs[name]}" for name in differing)


def _game(env: str) -> str:
    return game_of(env) or env
