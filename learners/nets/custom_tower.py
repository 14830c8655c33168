"""A user's tower, from `--tower module:Class`, takes the place of our convolutions."""

import torch
from torch import Tensor, nn

from playfield.learners.core.config.sections import NetworkConfig
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.nets.precision import KeepsPrecision, autocast
from playfield.replay.common import plugins
from playfield.replay.common.errors import InputError
from playfield.replay.spec import View


class CustomTower(KeepsPrecision):
    """This holds the user's module, which gets images (B, C, H, W) with bytes scaled to [0, 1]."""

    def __init__(self, view: View, stack: int, config: NetworkConfig) -> None:
        super().__init__()
        self._is_bytes = not view.floats
        shape = (stack * view.shape[0], *view.shape[1:])
        kind = plugins.load("tower", config.tower, config.code)
        if isinstance(kind, nn.Module):
            raise InputError("tower should be a class, and not an instance of one")
        with plugins.blaming("tower", config.tower):
            module = kind(shape)
            if not isinstance(module, nn.Module):
                raise InputError(f"tower = {config.tower!r}: should make an nn.Module")
            modes = {each: each.training for each in module.modules()}  # a part may be frozen
            with torch.no_grad():  # a squeeze() fails only on one image
                outputs = {count: module.eval()(torch.zeros(count, *shape)) for count in (2, 1)}
            for each, training in modes.items():
                each.training = training
        for count, features in outputs.items():
            is_tensor = isinstance(features, Tensor)
            if not (is_tensor and features.ndim == 2 and len(features) == count):
                got = tuple(features.shape) if is_tensor else type(features).__name__
                raise InputError(
                    f"tower = {config.tower!r}: from images {(count, *shape)} it should return "
                    f"features ({count}, F), but returned {got}"
                )
        self.module = module
        self.features = features.shape[1]

    def calibrate(self, obs: Tensor, parallel: DataParallel) -> None:
        """Do nothing, since the user's module is promised plain pixels."""

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> tuple[Tensor, torch.dtype]:
        """Turn (B, stack, C, H, W) into the input of `encode`."""
        return self._scaled(obs.flatten(1, 2).float()), dtype

    def encode(self, prepared: tuple[Tensor, torch.dtype]) -> Tensor:
        """Return the features (B, F), in the precision of the layers that follow."""
        images, dtype = prepared
        with autocast(images.device, dtype):
            features: Tensor = self.module(images)
        return features.to(dtype)

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of images (B, stack * C, H, W), as floats in the env's own range."""
        features: Tensor = self.module(self._scaled(images))
        return features

    def _scaled(self, images: Tensor) -> Tensor:
        return images / 255 if self._is_bytes else images
