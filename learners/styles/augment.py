"""Random changes to training images. The frames of one stack change alike."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.styles.config import StylesConfig, mirrored_actions


class Augmenter:
    def __init__(self, config: StylesConfig, spec: EnvSpec, generator: torch.Generator) -> None:
        self._config, self._generator = config, generator
        self._images = [(view, place) for view, place in spec.obs.places.items() if view.is_image]
        mirrored = mirrored_actions(spec) if config.mirror else range(spec.num_actions)
        self._mirrored = torch.tensor(mirrored, device=generator.device)

    def __call__(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """For (B, stack, bytes) and (B,)."""
        config, obs = self._config, obs.clone()
        draws = torch.rand(8, len(obs), 1, 1, generator=self._generator, device=obs.device) * 2 - 1
        across, down, turn, side, light, slope, distance, dark = draws
        shift = [(each * (config.shift_pixels + 0.499)).round() for each in (across, down)]
        angle, flips = turn * math.radians(config.rotation_degrees), (side < 0) & config.mirror
        for view, place in self._images:
            height, width = view.shape[1:]
            # In pixels from the centre.
            x = torch.arange(width, device=obs.device) - (width - 1) / 2
            y = torch.arange(height, device=obs.device)[:, None] - (height - 1) / 2
            source_x = (x * angle.cos() - y * angle.sin() + shift[0]) * (1 - 2 * flips)
            source_y = x * angle.sin() + y * angle.cos() + shift[1]
            grid = torch.stack([2 * source_x / width, 2 * source_y / height], 3)
            images = obs[..., place].reshape(len(obs), -1, height, width).float()
            images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
            edge = x * (math.pi * slope).cos() + y * (math.pi * slope).sin() > distance * width / 2
            gain = (1 + config.brightness * light) * (1 - config.shadow * dark.abs() * edge)
            images = (images * gain[:, None]).round_().clamp_(max=255)
            obs[..., place] = images.view(*obs.shape[:2], -1)
        return obs, torch.where(flips.flatten(), self._mirrored.take(action), action)
