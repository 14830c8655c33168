"""playfield --algo rainbow --tower my_tower:BatchNormTower"""

from torch import Tensor, nn


class BatchNormTower(nn.Module):
    """Three convolutions, each followed by BatchNorm."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        channels = shape[0]
        for width, kernel, stride in [(16, 4, 4), (32, 3, 2), (32, 3, 2)]:
            self.layers.append(nn.Conv2d(channels, width, kernel, stride, bias=False))
            self.layers.append(nn.BatchNorm2d(width))
            self.layers.append(nn.ReLU())
            channels = width

    def forward(self, images: Tensor) -> Tensor:
        """Turn images (B, C, H, W), from 0 to 1, into features (B, F)."""
        return self.layers(images).flatten(1)
