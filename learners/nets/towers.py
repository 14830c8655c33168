"""These are the layouts of the image towers. The driver reads their sizes without torch."""

import math
from typing import NamedTuple

VECTOR_FEATURES = 128


class Layout(NamedTuple):
    """A layout lists the layers of one tower."""

    convs: tuple[tuple[int, int, int], ...]  # (channels, kernel, stride)
    leaky: bool = False
    padded: bool = False  # where a stride would leave the far edges unseen
    blocks: tuple[int, ...] = ()  # the channels of residual blocks that follow, each at stride 2
    stages: tuple[int, ...] = ()  # the channels of IMPALA's stages
    kaiming: bool = False  # first weights under which a small sprite does not fade

    def fit(self, sides: tuple[int, ...]) -> tuple[list[int], int]:
        """Return each convolution's padding, and the features, for an image of these sides."""
        pads: list[int] = []
        for _, kernel, stride in self.convs:
            uneven = any((side - kernel) % stride for side in sides)
            is_first = not pads
            pad = 1 if self.padded and uneven and not is_first else 0
            pads.append(pad)
            sides = tuple((side + 2 * pad - kernel) // stride + 1 for side in sides)
        halvings = len(self.blocks) + (len(self.stages) + 1 if self.stages else 0)
        sides = tuple(math.ceil(side / 2**halvings) for side in sides)
        widths = [*(width for width, _, _ in self.convs), *self.blocks, *self.stages]
        return pads, widths[-1] * math.prod(sides)


TOWERS = {
    "tiny": Layout(((16, 4, 4), (32, 3, 2), (32, 3, 2)), padded=True, kaiming=True),
    "compact": Layout(((32, 4, 4), (32, 3, 2), (32, 3, 2)), padded=True, kaiming=True),
    "small": Layout(((16, 4, 4), (32, 3, 2), (64, 4, 2)), padded=True),
    "nature": Layout(((32, 8, 4), (64, 4, 2), (64, 3, 1))),
    "hexagon": Layout(((32, 7, 3), (64, 5, 2), (64, 3, 1)), leaky=True),
    "impala": Layout((), stages=(32, 64, 64)),
    "residual": Layout(((64, 7, 2), (64, 3, 2)), blocks=(128, 128, 256, 256)),
}
