import numpy as np
import pytest
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.cluster.backends.inline import InlineHandle
from playfield.learners.core.config.build import build_config
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.learner import Learner
from playfield.learners.core.worker import LearnerWorker
from playfield.replay.common.errors import PlayfieldError
from playfield.replay.common.prefetch import prefetch
from playfield.replay.prioritized.shard import PrioritizedShard, ReplaySettings
from playfield.replay.prioritized.table import PrioritizedReader

from helpers import make_actor, one_view


class Echo(Learner):
    """Gives each row its return as its priority."""

    loss, weight = 1.0, 0.0

    def update(self, batch, progress):
        return {"loss": torch.tensor(self.loss), "priorities": batch["reward"]}

    def weights(self):
        return {"w": np.array(self.weight)}


def make_trainer(device="cpu"):
    shard = PrioritizedShard(ReplaySettings(16, 1, 1, 0.5, 1), 0)
    make_actor("Terminates-v0", [shard]).collect(5, 0, None)
    context = LearnerContext(EnvSpec(one_view((1,), 1), 2, False, {}), 0, torch.device(device))
    learner = Echo(
        build_config({"algo": "rainbow"}), torch.nn.ParameterDict({"w": torch.zeros(())}), context
    )
    reader = PrioritizedReader([InlineHandle(shard)], 0, 8, 3)
    return LearnerWorker(learner, {"train": reader}), learner, shard


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_priority_reaches_its_own_item_however_the_calls_are_cut(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    worker, _, shard = make_trainer(device)
    for updates in (4, 1, 7):
        assert worker.train(updates, 0).updates == updates
        assert shard.snapshot()[0]()["weight"].tolist() == [1, 2, 4, 8, 0]


@pytest.mark.parametrize("what", ["loss", "weight"])
def test_nan_stops_training_before_it_reaches_the_replay(what):
    worker, learner, shard = make_trainer()
    setattr(learner, what, np.nan)
    with pytest.raises(PlayfieldError, match=f"the {what}"):
        worker.train(2, 0)
    assert shard.status().mass == 4


def test_prefetch_keeps_the_order_and_stays_a_bounded_way_ahead():
    source = iter(range(100))
    batches = prefetch(source, lambda number: -number, 4, 2)
    assert [next(batches) for _ in range(20)] == [-number for number in range(20)]
    assert 20 < next(source) <= 25
    assert list(prefetch(range(7), abs, 4, 2)) == list(range(7))
