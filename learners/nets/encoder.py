"""The encoder turns observations into features: a tower for each image, with the vectors joined."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from playfield.learners.core.config.sections import NetworkConfig
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.nets.custom_tower import CustomTower
from playfield.learners.nets.image_tower import ImageTower
from playfield.learners.nets.pixels import pixels_of
from playfield.learners.nets.scaling import mean_frame, squash, vector_scaling
from playfield.learners.nets.towers import VECTOR_FEATURES
from playfield.replay.common.errors import InputError
from playfield.replay.common.plugins import is_reference
from playfield.replay.spec import ObsSpec


class Prepared(NamedTuple):
    """These are observations on which the work that needs no weights is done. Only an Encoder reads
    them."""

    images: list[Any]
    vectors: Tensor | None


Views = Mapping[str, Tensor]  # floats by view: images (B, stack * C, H, W), vectors (B, stack * D)
Obs = Tensor | Prepared | Views


class Encoder(nn.Module):
    """The encoder turns a batch's `obs` (B, stack, bytes) into (B, `features`), for any env.

    It also takes the same observations as float `Views`, through which gradients can flow.
    """

    input_dtype: torch.dtype  # outside autocast
    calibrated: tuple[str, ...] = ()  # the input towers that came from another run as they are

    def __init__(self, spec: ObsSpec, config: NetworkConfig) -> None:
        super().__init__()
        self.input_dtype = torch.float32
        self._stack = spec.stack
        self._images = [(view, place) for view, place in spec.places.items() if view.is_image]
        self._vectors = [(view, place) for view, place in spec.places.items() if not view.is_image]
        if is_reference(config.tower) and not self._images:
            raise InputError(f"tower = {config.tower!r} is for images, and this env shows none")
        kind = CustomTower if is_reference(config.tower) else ImageTower
        self._towers: list[Any] = [kind(view, spec.stack, config) for view, _ in self._images]
        self.towers = nn.ModuleList(self._towers)
        self.features: int = sum(tower.features for tower in self._towers)
        if self._vectors:
            numbers = sum(view.shape[0] for view, _ in self._vectors)
            self.vectors = VectorTower(numbers, spec.stack, config)
            self.features += VECTOR_FEATURES
        self.shared = nn.Sequential()
        units = config.hidden_units
        if units:
            norm = nn.LayerNorm(units) if config.layer_norm else nn.Identity()
            self.shared.extend([nn.Linear(self.features, units), norm, nn.ReLU()])
            self.features = units

    def calibrate(self, obs: Tensor, parallel: DataParallel) -> None:
        """Learn how to centre and scale the inputs from these first observations."""
        inputs = [pixels_of(view, obs[..., place]) for view, place in self._images]
        inputs += [self._numbers(obs)] if self._vectors else []
        for (name, tower), own in zip(self.input_towers().items(), inputs, strict=True):
            if name not in self.calibrated:
                tower.calibrate(own, parallel)

    def input_towers(self) -> dict[str, Any]:
        """Return the towers that read the observations, under their names in this module."""
        towers = {f"towers.{number}": tower for number, tower in enumerate(self._towers)}
        return towers | ({"vectors": self.vectors} if self._vectors else {})

    def prepare(self, obs: Tensor) -> Prepared:
        """Do the first part of `forward`, which several passes over one batch can then share."""
        if obs.ndim != 3 or obs.dtype != torch.uint8:
            raise ValueError(
                f"an Encoder takes obs (B, stack, bytes) of uint8, and not {tuple(obs.shape)} of "
                f"{obs.dtype}; flatten any time axis into the batch"
            )
        dtype = self.input_dtype
        if torch.is_autocast_enabled(obs.device.type):
            dtype = torch.get_autocast_dtype(obs.device.type)
        images = [
            tower.prepare(pixels_of(view, obs[..., place]), dtype)
            for tower, (view, place) in zip(self._towers, self._images, strict=True)
        ]
        vectors = self.vectors.prepare(self._numbers(obs)).to(dtype) if self._vectors else None
        return Prepared(images, vectors)

    def forward(self, obs: Obs) -> Tensor:
        """Return the features (B, `features`)."""
        if isinstance(obs, Tensor):
            obs = self.prepare(obs)
        parts = self._encode(obs) if isinstance(obs, Prepared) else self._encode_views(obs)
        features: Tensor = self.shared(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
        return features

    def own_layers(self) -> list[nn.Conv2d | nn.Linear]:
        """Return the layers with weights, but for those of a user's tower."""
        theirs: set[nn.Module] = set()
        for tower in self._towers:
            if isinstance(tower, CustomTower):
                theirs.update(tower.modules())
        layers = [each for each in self.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
        return [layer for layer in layers if layer not in theirs]

    def _encode(self, obs: Prepared) -> list[Tensor]:
        parts = [tower.encode(x) for tower, x in zip(self._towers, obs.images, strict=True)]
        if obs.vectors is not None:
            parts.append(self.vectors(obs.vectors))
        return parts

    def _encode_views(self, obs: Views) -> list[Tensor]:
        parts = [
            tower(obs[view.name])
            for tower, (view, _) in zip(self._towers, self._images, strict=True)
        ]
        if self._vectors:
            stacks = [
                obs[view.name].reshape(-1, self._stack, *view.shape) for view, _ in self._vectors
            ]
            parts.append(self.vectors(self.vectors.prepare(torch.cat(stacks, 2))))
        return parts

    def _numbers(self, obs: Tensor) -> Tensor:
        return torch.cat([obs[..., place] for _, place in self._vectors], 2).view(torch.float32)


class VectorTower(nn.Module):
    """This tower is one layer over a stack of vectors, taken as sign(x) log(1 + |x|): small numbers
    pass nearly as they are, and a health of 100 cannot swamp the images."""

    mean: Tensor
    offset: Tensor
    gain: Tensor

    def __init__(self, numbers: int, stack: int, config: NetworkConfig) -> None:
        super().__init__()
        self._center = config.center_inputs
        self._scales = config.scale_inputs
        self.register_buffer("mean", torch.zeros(numbers))
        self.register_buffer("offset", torch.zeros(numbers), persistent=self._scales)
        self.register_buffer("gain", torch.ones(numbers), persistent=self._scales)
        self.linear = nn.Linear(stack * numbers, VECTOR_FEATURES)

    def calibrate(self, obs: Tensor, parallel: DataParallel) -> None:
        """Learn each number's offset, gain and mean from these first (B, stack, numbers)."""
        if self._scales:
            offset, gain = vector_scaling(obs.flatten(0, 1), parallel, self._center)
            self.offset.copy_(offset)
            self.gain.copy_(gain)
        if self._center:
            self.mean.copy_(mean_frame(self._squashed(obs), parallel).bfloat16())

    def _squashed(self, obs: Tensor) -> Tensor:
        return squash((obs - self.offset) * self.gain if self._scales else obs)

    def prepare(self, obs: Tensor) -> Tensor:
        """Turn (B, stack, numbers) into the input of `forward`."""
        return (self._squashed(obs) - self.mean).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the features (B, VECTOR_FEATURES) of what `prepare` gave."""
        return F.relu(self.linear(x))
