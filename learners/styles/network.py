"""A shared encoder and two shared layers, to which each head adds terms of low rank."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.nets.encoder import Encoder
from playfield.learners.styles.config import StylesConfig
from playfield.replay.spec import ObsSpec


class LowRankHeads(nn.Module):
    """W x + B_k A_k x, for all K heads at once (Hu et al. 2021)."""

    def __init__(self, inputs: int, outputs: int, heads: int, rank: int) -> None:
        super().__init__()
        self.shared = nn.Linear(inputs, outputs)
        self.down = nn.Parameter(torch.randn(heads, rank, inputs) * inputs**-0.5)
        # Not zero, as is usual: equal heads would get equal shares of every group.
        self.up = nn.Parameter(torch.randn(heads, rank, outputs) * 0.1 * rank**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        """From (B, inputs), or each head's own (K, B, inputs), to (K, B, outputs)."""
        if x.ndim == 2:
            low = nn.functional.linear(x, self.down.flatten(0, 1))
            low = low.unflatten(1, self.down.shape[:2]).transpose(0, 1)
        else:
            low = x @ self.down.mT
        return torch.baddbmm(self.shared(x), low, self.up)


class StyleNetwork(nn.Module):
    def __init__(self, config: StylesConfig, spec: EnvSpec) -> None:
        super().__init__()
        self._spec, self._merges = spec.obs, config.merge_frames
        seen = replace(spec.obs, stack=1) if config.merge_frames else spec.obs
        self.encoder = Encoder(seen, config.model_copy(update={"hidden_units": 0}))
        units, sizes = config.hidden_units, (config.heads, config.rank)
        self.hidden = LowRankHeads(self.encoder.features, units, *sizes)
        self.norm = nn.LayerNorm(units) if config.layer_norm else nn.Identity()
        self.out = LowRankHeads(units, spec.num_actions + 1, *sizes)

    def see(self, obs: Tensor) -> Tensor:
        """From (B, stack, bytes) to what the encoder takes."""
        return merged(self._spec, obs) if self._merges else obs

    def forward(self, obs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """From (B, stack, bytes) to log-probabilities (B, K, A) and values (B, K), in fp32."""
        features = self.encoder(self.encoder.prepare(self.see(obs), dtype))
        outputs = self.out(self.norm(self.hidden(features)).relu()).float().transpose(0, 1)
        return outputs[..., :-1].log_softmax(2), outputs[..., -1]


class Stages(nn.Module):
    """The second network starts as a copy of the first, which is then frozen."""

    stage: Tensor

    def __init__(self, config: StylesConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.first, self.second = StyleNetwork(config, spec), StyleNetwork(config, spec)
        self.register_buffer("stage", torch.ones(()))


def merged(spec: ObsSpec, obs: Tensor) -> Tensor:
    """(B, 1, bytes): the maximum over the stack of each image, and the newest of each vector."""
    frame = obs[:, -1:].clone()
    for view, place in spec.places.items():
        if view.is_image:
            frame[..., place] = obs[..., place].amax(1, keepdim=True)
    return frame
