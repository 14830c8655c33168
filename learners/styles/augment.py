"""Augmentation changes training images at random. The frames of one stack change alike."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.styles.config import StylesConfig, mirrored_actions


class Augmenter:
    """The augmenter shifts, turns, mirrors and shades images, as far as the settings allow."""

    def __init__(self, config: StylesConfig, spec: EnvSpec, generator: torch.Generator) -> None:
        self._config = config
        self._generator = generator
        self._images = [(view, place) for view, place in spec.obs.places.items() if view.is_image]
        mirrored = mirrored_actions(spec) if config.mirror else range(spec.num_actions)
        self._mirrored = torch.tensor(mirrored, device=generator.device)

    def __call__(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return changed copies of `obs` (B, stack, bytes) and of `action` (B,)."""
        config = self._config
        obs = obs.clone()
        # Each draw is (B, 1, 1), and uniform from -1 to 1.
        draws = torch.rand(8, len(obs), 1, 1, generator=self._generator, device=obs.device) * 2 - 1
        across, down, turn, side, light, slope, distance, dark = draws
        shift_x = (across * (config.shift_pixels + 0.499)).round()
        shift_y = (down * (config.shift_pixels + 0.499)).round()
        angle = turn * math.radians(config.rotation_degrees)
        flips = (side < 0) & config.mirror
        direction = torch.where(flips, -1, 1)
        shadow_angle = math.pi * slope
        for view, place in self._images:
            height, width = view.shape[1:]
            # Coordinates are in pixels from the centre.
            x = torch.arange(width, device=obs.device) - (width - 1) / 2
            y = torch.arange(height, device=obs.device)[:, None] - (height - 1) / 2
            source_x = (x * angle.cos() - y * angle.sin() + shift_x) * direction
            source_y = x * angle.sin() + y * angle.cos() + shift_y
            grid = torch.stack([2 * source_x / width, 2 * source_y / height], 3)
            images = obs[..., place].reshape(len(obs), -1, height, width).float()
            images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)

            in_shadow = x * shadow_angle.cos() + y * shadow_angle.sin() > distance * width / 2
            darkening = torch.where(in_shadow, config.shadow * dark.abs(), 0)
            gain = (1 + config.brightness * light) * (1 - darkening)
            images = (images * gain[:, None]).round_().clamp_(max=255)
            obs[..., place] = images.view(*obs.shape[:2], -1)
        return obs, torch.where(flips.flatten(), self._mirrored.take(action), action)
