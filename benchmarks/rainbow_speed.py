"""Time Rainbow while it learns, beside RLlib's DQN in its fastest arrangement.

Both play Pong with the Nature CNN, dueling streams of 512 units, 51 atoms, double Q-learning,
3-step returns, prioritized replay, no noise, batches of 32 and a replay ratio of 8.
About 12 minutes on two cores.
"""

import sys
from statistics import median

from playfield.benchmarks.common import compile_graphs, machine, peer, steady_progress, verdict
from playfield.benchmarks.tables import against, publish, timing_parser

ARRANGEMENTS = (
    "--runners 0 --threads 2 --envs 16 --fragment 4",
    "--runners 0 --threads 2 --envs 16 --fragment 16",
    "--runners 0 --threads 2 --envs 1 --fragment 4",
    "--runners 0 --threads 2 --envs 16 --fragment 4 --floats",
    "--runners 0 --threads 2 --envs 16 --fragment 4 --compile",
    "--runners 0 --threads 1 --envs 16 --fragment 4",
    "--runners 1 --threads 2 --envs 16 --fragment 16",
    "--runners 0 --learners 1 --threads 1 --envs 16 --fragment 4",
)
# Of the `paper` network without noise. RLlib's value stream has one output where ours has 51.
PARAMETERS = 3_473_413
RECIPE = (
    "--algo=rainbow",
    "--preset=paper",
    "--no-noisy",
    "--warmup-steps=1000",
    "--capacity=50000",
)
TARGETS = {"bf16": 7, "fp32": 4}  # RLlib computes in fp32


def rllib(arrangement: str, seconds: int) -> float:
    """Return RLlib's steps per second, or exit if its network is not about the size of ours."""
    result = peer("rllib_dqn", arrangement, seconds)
    parameters = result.get("parameters")
    if parameters and abs(parameters / PARAMETERS - 1) > 0.01:
        sys.exit(f"RLlib's network has {parameters:,} parameters, and ours {PARAMETERS:,}")
    return _report(f"RLlib {arrangement}", result["steps_per_second"], result["ratio"])


def playfield(precision: str, seconds: int) -> float:
    """Return our steps per second."""
    steps, updates, elapsed = steady_progress(
        *RECIPE, f"--precision={precision}", seconds=seconds, settle_seconds=15
    )
    # Steps count only as far as they were trained on.
    speed = min(steps, updates * 32 / 8) / elapsed
    return _report(f"Playfield in {precision}", speed, updates * 32 / steps)


def _report(name: str, speed: float, ratio: float) -> float:
    print(f"{name}: {speed:.1f} steps/s at a measured ratio of {ratio:.2f}", flush=True)
    if abs(ratio / 8 - 1) > 0.1:
        sys.exit("that is not the ratio of 8 that both sides must hold")
    return speed


def main() -> int:
    """Print the table of speeds, and return 1 if the target is missed."""
    parser = timing_parser(__doc__, 30)
    parser.add_argument("--arrangement", help="RLlib's flags; skips the search for the fastest")
    args = parser.parse_args()
    print(machine())
    fastest = args.arrangement or max(ARRANGEMENTS, key=lambda arrangement: rllib(arrangement, 20))
    precisions = list(TARGETS) if "with bf16" in machine() else ["fp32"]
    for precision in precisions:
        compile_graphs(*RECIPE, f"--precision={precision}", steps=2000)
    # Taking turns spreads any drift of the machine over both sides.
    turns = [
        (rllib(fastest, args.seconds), *(playfield(each, args.seconds) for each in precisions))
        for _ in range(args.rounds)
    ]
    theirs, *speeds = map(median, zip(*turns, strict=True))
    rows = [("", "Steps/s", "Over RLlib"), (f"RLlib's DQN, with `{fastest}`", f"{theirs:.1f}", "")]
    met = []
    for precision, ours in zip(precisions, speeds, strict=True):
        target = TARGETS[precision]
        met.append(verdict(f"Playfield in {precision} over RLlib", ours / theirs, target))
        cell = against(f"{ours / theirs:.1f}×", f"{target}×", met[-1])
        rows.append((f"Playfield in {precision}", f"**{ours:.1f}**", cell))
    publish("rainbow-speed", rows, args)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
