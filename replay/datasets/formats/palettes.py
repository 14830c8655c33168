"""The Atari's 128 NTSC colours as two emulators draw them: a line for each hue, as RGB."""

from functools import cache

import cv2
import numpy as np

ALE = """
    000000 4a4a4a 6f6f6f 8e8e8e aaaaaa c0c0c0 d6d6d6 ececec
    484800 69690f 86861d a2a22a bbbb35 d2d240 e8e84a fcfc54
    7c2c00 904811 a26221 b47a30 c3903d d2a44a dfb755 ecc860
    901c00 a33915 b55328 c66c3a d5824a e39759 f0aa67 fcbc74
    940000 a71a1a b83232 c84848 d65c5c e46f6f f08080 fc9090
    840064 97197a a8308f b846a2 c659b3 d46cc3 e07cd2 ec8ce0
    500084 68199a 7d30ad 9246c0 a459d0 b56ce0 c57cee d48cfc
    140090 331aa3 4e32b5 6848c6 7f5cd5 956fe3 a980f0 bc90fc
    000094 181aa7 2d32b8 4248c8 545cd6 656fe4 7580f0 8490fc
    001c88 183b9d 2d57b0 4272c2 548ad2 65a0e1 75b5ef 84c8fc
    003064 185080 2d6d98 4288b0 54a0c5 65b7d9 75cceb 84e0fc
    004030 18624e 2d8169 429e82 54b899 65d1ae 75e7c2 84fcd4
    004400 1a661a 328432 48a048 5cba5c 6fd26f 80e880 90fc90
    143c00 355f18 527e2d 6e9c42 87b754 9ed065 b4e775 c8fc84
    303800 505916 6d762b 88923e a0ab4f b7c25f ccd86e e0ec7c
    482c00 694d14 866a26 a28638 bb9f47 d2b656 e8cc63 fce070
"""
JAVATARI = """
    000000 404040 6c6c6c 909090 b0b0b0 c8c8c8 dcdcdc f4f4f4
    444400 646410 848424 a0a034 b8b840 d0d050 e8e85c fcfc68
    702800 844414 985c28 ac783c bc8c4c cca05c dcb468 ecc878
    841800 983418 ac5030 c06848 d0805c e09470 eca880 fcbc94
    880000 9c2020 b03c3c c05858 d07070 e08888 eca0a0 fcb4b4
    78005c 8c2074 a03c88 b0589c c070b0 d084c0 dc9cd0 ecb0e0
    480078 602090 783ca4 8c58b8 a070cc b484dc c49cec d4b0fc
    140084 302098 4c3cac 6858c0 7c70d0 9488e0 a8a0ec bcb4fc
    000088 1c209c 3840b0 505cc0 6874d0 7c8ce0 90a4ec a4b8fc
    00187c 1c3890 3854a8 5070bc 6888cc 7c9cdc 90b4ec a4c8fc
    002c5c 1c4c78 386890 5084ac 689cc0 7cb4d4 90cce8 a4e0fc
    003c2c 1c5c48 387c64 509c80 68b494 7cd0ac 90e4c0 a4fcd4
    003c00 205c20 407c40 5c9c5c 74b474 8cd08c a4e4a4 b8fcb8
    143800 345c1c 507c38 6c9850 84b468 9ccc7c b4e490 c8fca4
    2c3000 4c501c 687034 848c4c 9ca864 b4c078 ccd488 e0ec9c
    442800 644818 846830 a08444 b89c58 d0b46c e8cc7c fce08c
"""


def colors(palette: str) -> np.ndarray:
    """Return a palette as (128, 3), in OpenCV's order: blue, green, red."""
    return np.frombuffer(bytes.fromhex(palette), np.uint8).reshape(-1, 3)[:, ::-1]


@cache
def _table() -> np.ndarray:
    """Return for each 16-bit colour ALE's version of the nearest that Javatari has."""
    codes = np.arange(2**16, dtype=np.uint16).view(np.uint8).reshape(1, -1, 2)
    pixels = cv2.cvtColor(codes, cv2.COLOR_BGR5652BGR)[0].astype(np.float32)
    theirs = colors(JAVATARI).astype(np.float32)
    # These are the squared distances, less a term that is the same for all 128. All are exact.
    gaps = np.square(theirs).sum(1) - 2 * pixels @ theirs.T
    return np.ascontiguousarray(colors(ALE)[gaps.argmin(1)])


def from_javatari(image: np.ndarray) -> np.ndarray:
    """Return a screenshot (H, W, 3) as ALE would have drawn it."""
    codes = cv2.cvtColor(image, cv2.COLOR_BGR2BGR565).view(np.uint16)[..., 0]
    return _table().take(codes, 0)
