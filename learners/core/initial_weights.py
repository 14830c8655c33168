"""With `--init-from`, a new network takes those of another run's weights that fit it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from playfield.actors.interfaces import Weights

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class InitialWeights:
    """These are the other run's tensors that fit, with what a learner must know about them."""

    weights: Weights
    state: Weights | None  # of the other run's learner, if it has the same algorithm
    is_same_env: bool
    updates: int  # that they were trained for
    remarks: tuple[str, ...]  # which say what was kept

    def load_into(self, network: "nn.Module") -> None:
        """Copy the weights into a new network. Layers that are kept go on with the centring and
        scaling that they learned under, unless they are to see another game's screens."""
        from playfield.learners.core.weights import to_tensors
        from playfield.learners.nets.encoder import Encoder

        network.load_state_dict(to_tensors(self.weights), strict=False)
        for prefix, encoder in network.named_modules():
            if not isinstance(encoder, Encoder):
                continue
            for name, tower in encoder.input_towers().items():
                first_layer = [f"{prefix}.{name}.{own}" for own, _ in tower.named_parameters()][:1]
                is_kept = all(each.removeprefix(".") in self.weights for each in first_layer)
                if is_kept and (self.is_same_env or name == "vectors"):
                    encoder.calibrated += (name,)


def fitting_weights(network: "nn.Module", offered: Weights) -> Weights:
    """Return the offered tensors that the network has under the same name and shape. A layer is
    taken whole or not at all, since a bias means nothing beside new weights."""
    shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    shared = [name for name in shapes if name in offered]
    misfits = {name for name in shared if offered[name].shape != shapes[name]}
    layers = {name for name, module in network.named_modules() if not any(module.children())}
    spoiled = {_owner(name) for name in misfits} & layers
    return {n: offered[n] for n in shared if n not in misfits and _owner(n) not in spoiled}


def outline(names: Iterable[str], among: Iterable[str]) -> list[str]:
    """Name these tensors briefly: a module stands for its own, unless it has others `among` all."""
    chosen = list(names)
    mixed = {prefix for name in set(among).difference(chosen) for prefix in _prefixes(name)}
    shortest = (next(each for each in _prefixes(name) if each not in mixed) for name in chosen)
    return list(dict.fromkeys(shortest))


def share_kept(network: "nn.Module", kept: Mapping[str, object]) -> float:
    """Return the share of the network's trained numbers that are among the `kept`."""
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    return sum(size for name, size in sizes.items() if name in kept) / max(sum(sizes.values()), 1)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
