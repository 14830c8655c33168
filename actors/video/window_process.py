"""This program is behind a `Window`. It draws the pictures that arrive on its standard input."""

import math
import struct
import sys

SIZE = struct.Struct("II")  # the height and width that come before each picture
_FRAMES_PER_SECOND = 30
_MIN_HEIGHT = 480


def _run() -> None:
    import pygame

    try:
        pygame.display.init()
    except pygame.error as error:
        print(error)
        return
    print(flush=True)  # an empty line tells the `Window` that all is well
    pygame.display.set_caption(sys.argv[1])
    clock = pygame.time.Clock()
    source = sys.stdin.buffer
    while (size := source.read(SIZE.size)) and not pygame.event.get(pygame.QUIT):
        height, width = SIZE.unpack(size)
        pixels = source.read(height * width * 3)
        if len(pixels) < height * width * 3:
            return
        picture = pygame.image.frombuffer(pixels, (width, height), "RGB")
        picture = pygame.transform.scale_by(picture, math.ceil(_MIN_HEIGHT / height))
        surface = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        surface.blit(picture)
        pygame.display.flip()
        pygame.event.clear(pump=False)
        clock.tick(_FRAMES_PER_SECOND)


if __name__ == "__main__":
    _run()
