import numpy as np
import pyarrow.parquet as pq
import pytest

from playfield.replay.datasets.formats import rllib
from playfield.replay.frames import FrameStack
from playfield.replay.spec import ObsSpec, View

from helpers import random_dataset

OBS = ObsSpec((View("rgb", (3, 5, 4)), View("bits", (1, 3, 3), True), View("numbers", (2,))), 3)


@pytest.mark.parametrize("rows", [1, 4, 1000])
@pytest.mark.parametrize("view", OBS.views, ids=lambda view: view.name)
def test_transitions_hold_the_stacks_that_an_actor_sees(cli, monkeypatch, view, rows):
    shape = rllib.shape_of(OBS, view)
    monkeypatch.setattr(rllib, "_GROUP_BYTES", 8 * rows * int(np.prod(shape)))
    episodes, expected = random_dataset("data", OBS, [1, 2, 3, 4, 30]), []
    for number, (frames, actions, rewards, terminated) in enumerate(episodes):
        stack, seen = FrameStack(OBS, 1), []
        for t, frame in enumerate(frames):
            array = OBS.unpack(stack.push(frame[None], np.array([t == 0])))[view.name][0]
            array = np.moveaxis(np.concatenate(array), 0, -1).astype("f4")
            seen.append((array / np.float32(255 if view.name == "rgb" else 1)).ravel().tolist())
        for t, (action, reward) in enumerate(zip(actions, rewards, strict=True)):
            ends = [t == len(actions) - 1 and each for each in (terminated, not terminated)]
            expected.append(
                [str(number), t, seen[t], action, np.float32(reward), seen[t + 1], *ends]
            )

    code, text, _ = cli("export", "rllib", "data", "--out=out", "--view", view.name)
    table = pq.read_table("out")
    assert code == 0 and str(shape) in text and tuple(table["obs"].type.shape) == shape
    assert [list(row.values()) for row in table.to_pylist()] == expected


def test_one_grey_frame_is_a_plain_tensor(cli):
    random_dataset("data", ObsSpec((View("screen", (1, 5, 4)),), 1), [3])
    assert cli("export", "rllib", "data", "--out=out")[0] == 0
    kind = pq.read_table("out")["obs"].type
    assert kind.shape == [5, 4, 1] and kind.permutation in (None, [0, 1, 2])


def test_several_views_need_a_choice_and_an_empty_dataset_is_refused(refuses):
    random_dataset("data", OBS, [3])
    refuses("export", "rllib", "data", "--out=out", naming="--view: rgb, bits, numbers")
    refuses("export", "rllib", "data", "--out=out", "--view=RGB", naming="the nearest is 'rgb'")
    random_dataset("empty", OBS, [])
    refuses("export", "rllib", "empty", "--out=out", naming="empty has no episode")


def test_an_image_of_floats_keeps_its_values(cli):
    obs = ObsSpec((View("depth", (1, 5, 4), floats=True),), 1)
    ((frames, *_),) = random_dataset("data", obs, [3])
    code, text, _ = cli("export", "rllib", "data", "--out=out")
    assert code == 0 and "Box(-np.inf, np.inf, (5, 4, 1))" in text
    assert pq.read_table("out")["obs"].to_pylist() == frames[:-1].view("f4").tolist()
