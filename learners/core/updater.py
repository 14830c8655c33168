"""A learner's updates are run here, as replays of one graph wherever that is possible."""

from typing import Any

from playfield.kernels.capture import Captured, Mode, Values
from playfield.learners.core.learner import Batch, Learner, Metrics

_PROGRESS = "the run's progress"  # a name that no column of a batch has


class Updater(Captured):
    """The updater stands for `learner.learn`."""

    def __init__(self, learner: Learner[Any, Any]) -> None:
        def learn(values: Values) -> Metrics:
            batch = dict(values)
            progress = batch.pop(_PROGRESS)
            return learner.learn(batch, progress)

        config = learner.config
        context = learner.context
        # A graph does not hold the messages between learners.
        mode: Mode = config.capture if context.parallel.size == 1 else "never"
        super().__init__("the update", learn, learner, context.device, mode, config.inline)

    def learn(self, batch: Batch, progress: float) -> Metrics:
        """Learn from one batch, at this fraction of the budget."""
        metrics: Any = self({**batch, _PROGRESS: float(progress)}, progress)
        return metrics  # type: ignore[no-any-return]
