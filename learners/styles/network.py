"""The heads share an encoder and two layers, to which each adds terms of low rank."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core.config.sections import NetworkConfig
from playfield.learners.nets.encoder import Encoder, Views
from playfield.learners.styles.config import StylesConfig
from playfield.replay.spec import ObsSpec


class LowRankHeads(nn.Module):
    """This layer computes W x + B_k A_k x, for all K heads at once (Hu et al. 2021)."""

    def __init__(self, inputs: int, outputs: int, heads: int, rank: int) -> None:
        super().__init__()
        self.shared = nn.Linear(inputs, outputs)
        self.down = nn.Parameter(torch.randn(heads, rank, inputs) * inputs**-0.5)
        # Not zero, as is usual: equal heads would get equal shares of every group.
        self.up = nn.Parameter(torch.randn(heads, rank, outputs) * 0.1 * rank**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        """Turn (B, inputs), or each head's own (K, B, inputs), into (K, B, outputs)."""
        if x.ndim == 2:
            low = nn.functional.linear(x, self.down.flatten(0, 1))
            low = low.unflatten(1, self.down.shape[:2]).transpose(0, 1)
        else:
            low = x @ self.down.mT
        return torch.baddbmm(self.shared(x), low, self.up)


class StyleNetwork(nn.Module):
    """This is the network of one stage, with a policy and a value for each of K heads."""

    def __init__(self, config: StylesConfig, spec: EnvSpec) -> None:
        super().__init__()
        self._spec = spec.obs
        self._merges = config.merge_frames
        seen = replace(spec.obs, stack=1) if config.merge_frames else spec.obs
        towers_alone = NetworkConfig(
            code=config.code,
            tower=config.tower,
            center_inputs=config.center_inputs,
            scale_inputs=config.scale_inputs,
            hidden_units=0,
        )
        self.encoder = Encoder(seen, towers_alone)
        units = config.hidden_units
        self.hidden = LowRankHeads(self.encoder.features, units, config.heads, config.rank)
        self.norm = nn.LayerNorm(units) if config.layer_norm else nn.Identity()
        self.out = LowRankHeads(units, spec.num_actions + 1, config.heads, config.rank)

    def see(self, obs: Tensor) -> Tensor:
        """Return what the encoder takes of (B, stack, bytes)."""
        return merged(self._spec, obs) if self._merges else obs

    def forward(self, obs: Tensor | Views) -> tuple[Tensor, Tensor]:
        """Return log-probabilities (B, K, A) and values (B, K), in fp32."""
        if isinstance(obs, Tensor):
            obs = self.see(obs)
        elif self._merges:
            obs = merged_views(self._spec, obs)
        features = self.encoder(obs)
        hidden = self.norm(self.hidden(features)).relu()
        outputs = self.out(hidden).float().transpose(0, 1)
        return outputs[..., :-1].log_softmax(2), outputs[..., -1]


class Stages(nn.Module):
    """Each stage has a network. The second starts as a copy of the first, which is then frozen."""

    stage: Tensor

    def __init__(self, config: StylesConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.first = StyleNetwork(config, spec)
        self.second = StyleNetwork(config, spec)
        self.register_buffer("stage", torch.ones(()))
        self.plays_second = False  # which the policy chooses

    def forward(self, obs: Tensor | Views) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities (B, K, A) and values (B, K) of the stage that plays."""
        network = self.second if self.plays_second else self.first
        outputs: tuple[Tensor, Tensor] = network(obs)
        return outputs


def merged(spec: ObsSpec, obs: Tensor) -> Tensor:
    """Return one frame (B, 1, bytes): each image's maximum over the stack, and the last vectors."""
    frame = obs[:, -1:].clone()
    for view, place in spec.places.items():
        if view.is_image:
            frame[..., place] = obs[..., place].amax(1, keepdim=True)
    return frame


def merged_views(spec: ObsSpec, obs: Views) -> Views:
    """Do what `merged` does to float views, through which gradients flow."""
    stacks = {view: obs[view.name].reshape(-1, spec.stack, *view.shape) for view in spec.views}
    return {
        view.name: stack.amax(1) if view.is_image else stack[:, -1]
        for view, stack in stacks.items()
    }
