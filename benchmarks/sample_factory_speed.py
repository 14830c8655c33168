"""Time A2C beside Sample Factory's APPO, on Atari and on ViZDoom.

The network, the 16 envs and the updates are those of `a2c_speed`. Doom's screen is one RGB frame
of 84x84. About 10 minutes on two cores.
"""

import sys
from statistics import median

from playfield.benchmarks.a2c_speed import COMPILING_STEPS, PONG, RECIPE, playfield, time_peer
from playfield.benchmarks.common import compile_graphs, machine
from playfield.benchmarks.tables import publish, timing_parser

ARRANGEMENTS = ("--workers 2", "--workers 2 --splits 2", "--workers 1 --serial")
SCREEN = ("--no-grayscale", "--frame-stack=1")
DOOM = (
    "--env=doom/defend_the_center",
    *SCREEN,
    "--actors=2",
    "--envs-per-actor=8",
    "--rollouts-per-update=2",
)
GAMES = {"Pong": ("", PONG), "`doom/defend_the_center`": ("--doom", DOOM)}


def compare(game: str, seconds: int, rounds: int) -> list[str]:
    """Time both sides on a game, and return its row of the table."""
    flag, flags = GAMES[game]

    def theirs(arrangement: str, seconds: int) -> float:
        return time_peer("sample_factory_appo", f"{arrangement} {flag}", seconds, "sample-factory")

    fastest = max(ARRANGEMENTS, key=lambda arrangement: theirs(arrangement, 10))
    compile_graphs(*RECIPE, *flags, steps=COMPILING_STEPS)
    turns = [(theirs(fastest, seconds), playfield(flags, seconds)) for _ in range(rounds)]
    appo, ours = map(median, zip(*turns, strict=True))
    return [game, f"{appo:,.0f}, with `{fastest}`", f"{ours:,.0f}", f"**{ours / appo:.2f}×**"]


def main() -> int:
    """Print the table of speeds."""
    args = timing_parser(__doc__, 20).parse_args()
    print(machine())
    rows = [compare(game, args.seconds, args.rounds) for game in GAMES]
    head = ["Steps/s", "Sample Factory", "Playfield", "Ratio"]
    publish("sample-factory-speed", [head, *rows], args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
