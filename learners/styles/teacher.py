"""Another run that values a dataset's actions, though it may see and act in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.learners.core.algorithm import Critic
from playfield.learners.core.config.dataset import OfflineConfig
from playfield.learners.core.config.sections import Place, RunConfig
from playfield.replay.common.errors import InputError
from playfield.replay.spec import View

if TYPE_CHECKING:
    from playfield.learners.core.device import Device

TEACHER_FRAMES = 4  # that batches hold for a teacher, whatever the learner's own stack
_JOYSTICK = ("UP", "DOWN", "LEFT", "RIGHT", "FIRE")


class TeacherConfig(OfflineConfig):
    """Teacher"""

    resume_settings: ClassVar = (*OfflineConfig.resume_settings, "teacher")

    teacher: Place = None
    """A Rainbow or A2C run that values the actions; without one, the dataset's returns do."""

    def check_resume(self, saved: Mapping[str, Any]) -> None:
        if saved.get("teacher") and not self.teacher:
            raise InputError("the run has fitted no values of its own, so it needs a teacher")


@dataclass(frozen=True)
class Teacher:
    config: RunConfig
    spec: EnvSpec
    algorithm: Any  # an Appraiser
    weights: Weights
    state: Weights
    remarks: tuple[str, ...] = ()  # for the user

    def critic(self, compute: "Device") -> Critic:
        learner = self.algorithm.learner(self.config, self.spec, compute, 0)
        learner.restore(self.weights, self.state)
        return Critic(self.algorithm.discount(self.config), learner.values)

    def __str__(self) -> str:
        return f"a run of {self.config.algo} on {self.config.env}"

    def check(self, config: TeacherConfig, spec: EnvSpec) -> None:
        """Refuse differences that cannot be reconciled."""
        from playfield.actors.envs.atari.vector import game_of

        def refuse(reason: str) -> None:
            raise InputError(f"teacher = {config.teacher}: {reason}")

        if (game_of(self.config.env) or self.config.env) != (game_of(config.env) or config.env):
            refuse(f"it plays {self.config.env}, and not {config.env}")
        skip, own = self.spec.protocol.get("frame_skip"), spec.protocol.get("frame_skip")
        if skip != own:
            refuse(f"its steps are {skip} frames, and the dataset's {own}")
        if (stack := self.spec.obs.stack) > max(spec.obs.stack, TEACHER_FRAMES):
            refuse(f"it sees {stack} frames at once; give --frame-stack {stack}")
        ours = {view.name: view for view in spec.obs.views}
        for view in self.spec.obs.views:
            if view.name not in ours or not _converts(ours[view.name], view):
                refuse(
                    f"it sees {view.name} as {view.describe()}, which the dataset's views cannot "
                    "give"
                )

    def actions_for(self, spec: EnvSpec) -> list[int]:
        """For each of the env's actions, the teacher's that presses most of its buttons and no
        other. A game ignores what its own set of actions leaves out."""
        if not spec.action_names or spec.action_names == self.spec.action_names:
            return list(range(spec.num_actions))
        theirs = [_buttons(name) for name in self.spec.action_names]
        return [
            max(range(len(theirs)), key=lambda n: (theirs[n] <= pressed, len(theirs[n] & pressed)))
            for pressed in map(_buttons, spec.action_names)
        ]


@runtime_checkable
class Pupil(Protocol):
    def consult(self, teacher: Teacher) -> None: ...


def _converts(ours: View, theirs: View) -> bool:
    """Any size of an image can be made from another, and grey from RGB."""
    if ours.is_bytes and theirs.is_bytes:
        return ours.shape[0] == theirs.shape[0] or (ours.shape[0], theirs.shape[0]) == (3, 1)
    return ours == theirs


def _buttons(action: str) -> set[str]:
    """ALE runs the joystick's together, and ViZDoom's are words."""
    joystick = [button for button in _JOYSTICK if button in action]
    return set(joystick if "".join(joystick) == action else action.split()) - {"NOOP"}
