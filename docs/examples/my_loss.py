"""playfield --algo my_loss:ConservativeRainbow --penalty 0.05"""

from torch import Tensor

import playfield


class ConservativeRainbow(playfield.Rainbow):
    """Rainbow, with CQL's penalty on the values of actions that were not taken."""

    class Config(playfield.Rainbow.Config):
        """This setting is the penalty's own."""

        penalty: float = 0.01
        """The weight of the penalty in the loss."""

    def loss(self, config: Config, step: playfield.Transitions) -> tuple[Tensor, Tensor]:
        """Return each transition's loss and its new priority, both (B,)."""
        losses, priorities = super().loss(config, step)
        gap = step.q_values.logsumexp(1) - step.q_taken
        return losses + config.penalty * gap, priorities
