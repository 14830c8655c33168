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
        for _ in self.blocks:
            sides = tuple(math.ceil(side / 2) for side in sides)
        channels = self.blocks[-1] if self.blocks else self.convs[-1][0]
        return pads, channels * math.prod(sides)


TOWERS = {
    "tiny": Layout(((16, 4, 4), (32, 3, 2), (32, 3, 2)), padded=True, kaiming=True),
    "small": Layout(((16, 4, 4), (32, 3, 2), (64, 4, 2)), padded=True),
    "nature": Layout(((32, 8, 4), (64, 4, 2), (64, 3, 1))),
    "hexagon": Layout(((32, 7, 3), (64, 5, 2), (64, 3, 1)), leaky=True),
    "residual": Layout(((64, 7, 2), (64, 3, 2)), blocks=(128, 128, 256, 256)),
}
