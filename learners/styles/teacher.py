"""A teacher is another run that values a dataset's actions. It may see and act in its own way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typing_extensions import override

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.actors.settings import Mark
from playfield.learners.core.algorithm import SavedRun
from playfield.learners.core.config.composed import Config
from playfield.learners.core.config.dataset import OfflineConfig
from playfield.learners.core.config.sections import Place
from playfield.replay.common.errors import InputError, fitting
from playfield.replay.spec import View

if TYPE_CHECKING:
    from torch import Tensor

    from playfield.learners.core.device import LearnerContext

TEACHER_FRAMES = 4  # that batches hold for a teacher, whatever the learner's own stack
_JOYSTICK = ("UP", "DOWN", "LEFT", "RIGHT", "FIRE")


class TeacherConfig(OfflineConfig):
    """This setting names the run that values the dataset's actions."""

    teacher: Annotated[Place, Mark.RESUMABLE] = None
    """A run of rainbow, dqn, a2c or ppo that values the actions; without one, the returns do."""

    @override
    def check_resume(self, saved: Mapping[str, Any]) -> None:
        if saved.get("teacher") and not self.teacher:
            raise InputError("the run has fitted no values of its own, so it needs a teacher")


@dataclass(frozen=True)
class Teacher:
    """A teacher is a trained run, in the form in which a learner gets it."""

    config: Config
    spec: EnvSpec
    gamma: float
    weights: Weights
    state: Weights

    def value_function(self, context: "LearnerContext") -> "Callable[[Tensor], Tensor]":
        """Return the function from (B, stack, bytes) to Q-values (B, A) or to values (B,), in the
        units of the rewards that the teacher learned from."""
        from playfield.learners.core.factories import make_network
        from playfield.learners.core.registry import algorithm_of
        from playfield.learners.core.weights import to_tensors

        network = make_network(self.config, self.spec, 0).to(context.device).eval()
        with fitting():
            network.load_state_dict(to_tensors(self.weights))
            algorithm_of(self.config).load_statistics(network, self.state)

        def values(obs: "Tensor") -> "Tensor":
            with context.autocast():
                outputs = network(obs)
            result: Tensor = outputs[-1] if isinstance(outputs, tuple) else outputs
            return result.float()

        return values

    def check(self, config: TeacherConfig, spec: EnvSpec) -> None:
        """Refuse differences that cannot be reconciled."""
        from playfield.actors.envs.atari.vector import game_of

        def refuse(reason: str) -> None:
            raise InputError(f"teacher = {config.teacher}: {reason}")

        their_game = game_of(self.config.env) or self.config.env
        our_game = game_of(config.env) or config.env
        if their_game != our_game:
            refuse(f"it plays {self.config.env}, and not {config.env}")
        their_skip = self.spec.protocol.get("frame_skip")
        our_skip = spec.protocol.get("frame_skip")
        if their_skip != our_skip:
            refuse(f"its steps are {their_skip} frames, and the dataset's {our_skip}")
        stack = self.spec.obs.stack
        if stack > max(spec.obs.stack, TEACHER_FRAMES):
            refuse(f"it sees {stack} frames at once; give --frame-stack {stack}")
        ours = {view.name: view for view in spec.obs.views}
        for view in self.spec.obs.views:
            if view.name not in ours or not _converts(ours[view.name], view):
                refuse(
                    f"it sees {view.name} as {view.describe()}, which the dataset's views cannot "
                    "give"
                )

    def actions_for(self, spec: EnvSpec) -> list[int]:
        """Return for each of the env's actions the teacher's that presses most of its buttons and
        no other. A game ignores what its own set of actions leaves out."""
        if not spec.action_names or spec.action_names == self.spec.action_names:
            return list(range(spec.num_actions))
        theirs = [_buttons(name) for name in self.spec.action_names]

        def nearest(pressed: set[str]) -> int:
            fits = [(buttons <= pressed, len(buttons & pressed)) for buttons in theirs]
            return fits.index(max(fits))

        return [nearest(_buttons(name)) for name in spec.action_names]


def load_teacher(run: SavedRun, config: TeacherConfig, spec: EnvSpec) -> Teacher:
    """Return the teacher, once it is known to have values and to play the same game."""
    from playfield.learners.core.registry import algorithm_of  # which imports this module

    gamma = algorithm_of(run.config).discount(run.config)
    if gamma is None:
        raise InputError(
            f"teacher = {config.teacher}: that is a run of {run.config.algo}, not rainbow or a2c"
        )
    weights = run.checkpoint.read("weights")
    state = run.checkpoint.read("learner")
    teacher = Teacher(run.config, run.spec, gamma, weights, state)
    teacher.check(config, spec)
    return teacher


def _converts(ours: View, theirs: View) -> bool:
    """Tell whether our view can give theirs. An image can be resized, and RGB made grey."""
    if ours.is_bytes and theirs.is_bytes:
        return ours.shape[0] == theirs.shape[0] or (ours.shape[0], theirs.shape[0]) == (3, 1)
    return ours == theirs


def _buttons(action: str) -> set[str]:
    """Return an action's buttons. ALE runs their names together, and ViZDoom's are words."""
    joystick = [button for button in _JOYSTICK if button in action]
    buttons = joystick if "".join(joystick) == action else action.split()
    return set(buttons) - {"NOOP"}
