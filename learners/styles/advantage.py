"""A teacher gives the advantages of a batch of groups, with its own views, actions and rewards."""

import math
from functools import cache

import torch
from torch import Tensor

from playfield.learners.core.device import LearnerContext
from playfield.learners.styles.loss import n_step_return
from playfield.learners.styles.teacher import Teacher
from playfield.replay.spec import LUMA, ObsSpec


class TeacherAdvantages:
    """This has a teacher value a dataset's actions, translated into the teacher's own terms."""

    def __init__(self, teacher: Teacher, context: LearnerContext) -> None:
        self._teacher = teacher
        self._spec = context.spec
        self._value_function = teacher.value_function(context)
        self._actions = torch.tensor(teacher.actions_for(context.spec), device=context.device)

    @torch.no_grad()
    def advantages(self, batch: dict[str, Tensor]) -> Tensor:
        """Return each step's advantage (G, S). From Q-values it is Q(s, a) less the best Q, and
        from state values it is the n-step return less V(s)."""
        teacher = self._teacher
        now = self._values(batch["obs"])
        if now.ndim == 3:
            action = self._actions.take(batch["action"])
            q_taken = now.gather(2, action[..., None])[..., 0]
            return q_taken - now.amax(2)

        rewards = batch["rewards"] * teacher.config.reward_scale
        if teacher.spec.clip_rewards:
            rewards = rewards.clamp(-1, 1)
        not_terminated = batch["not_terminated"]
        later = self._values(batch["next_obs"])
        if teacher.spec.is_atari and teacher.config.life_loss_ends_return:
            # The teacher values the rest of one life, so the next life is no gain. Where a dataset
            # does not mark lives, any rise in value may be a new life, and none counts.
            lost = batch["life_lost"]
            lost_before = lost.cumsum(2) - lost.long()
            rewards = rewards * (lost_before == 0)
            not_terminated = not_terminated & ~lost.any(2)
            later = torch.where(batch["knows_lives"][:, None], later, torch.minimum(later, now))
        return n_step_return(rewards, batch["reach"], not_terminated, later, teacher.gamma) - now

    def _values(self, obs: Tensor) -> Tensor:
        theirs = convert(obs.flatten(0, 1), self._spec.obs, self._teacher.spec.obs)
        return torch.unflatten(self._value_function(theirs), 0, obs.shape[:2])


def convert(obs: Tensor, ours: ObsSpec, theirs: ObsSpec) -> Tensor:
    """Convert (B, frames, bytes) to the stack and the views of another spec."""
    obs = obs[:, -theirs.stack :]
    if ours.views == theirs.views:
        return obs
    result = obs.new_zeros(*obs.shape[:2], theirs.frame_bytes)
    sources = {view.name: (view, place) for view, place in ours.places.items()}
    for view, place in theirs.places.items():
        source, source_place = sources[view.name]
        part = obs[..., source_place]
        if source != view:
            images = part.reshape(-1, *source.shape).float()
            if source.shape[0] != view.shape[0]:
                planes = zip(LUMA, images.unbind(1), strict=True)
                images = torch.stack([share * plane for share, plane in planes]).sum(0)[:, None]
            rows = _areas(source.shape[1], view.shape[1], obs.device)
            columns = _areas(source.shape[2], view.shape[2], obs.device)
            images = rows @ images @ columns.T
            part = images.round().view(*obs.shape[:2], math.prod(view.shape))
        result[..., place] = part
    return result


@cache
def _areas(old: int, new: int, device: torch.device) -> Tensor:
    """Return how much of each new pixel each old one covers, (new, old), as the envs resize."""
    edges = torch.arange(new + 1, device=device)[:, None] * old / new
    return (edges - torch.arange(old, device=device)).clamp(0, 1).diff(dim=0) * new / old
