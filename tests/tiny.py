"""Flags that make a run of each algorithm on the scripted envs take about a second."""

TINY = [
    *("--algo=rainbow", "--env=fixtures:Cue-v0", "--warmup-steps=300", "--capacity=4000"),
    *("--hidden-units=32", "--batch-size=32", "--envs-per-actor=4", "--segment-steps=16"),
    "--replay-ratio=4",
    *("--publish-every-updates=8", "--target-sync-updates=20", "--n-step=2", "--atoms=11"),
    *("--value-max=1", "--learning-rate=3e-3", "--learner-threads=1", "--device=cpu"),
]
TINY_A2C = [
    *(
        "--algo=a2c",
        "--preset=plain",
        "--env=fixtures:Cue-v0",
        "--hidden-units=32",
        "--envs-per-actor=8",
    ),
    *("--rollout-steps=4", "--learning-rate=5e-3", "--learner-threads=1", "--device=cpu"),
]
TINY_DT = [
    *("--algo=dt-rwkv", "--hidden-units=16", "--width=16", "--window-steps=4", "--batch-size=16"),
    *("--steps-per-timestep=1", "--warmup-updates=5", "--learning-rate=1e-2", "--dropout=0"),
    *("--learner-threads=1", "--device=cpu", "--temperature=1"),
]
TINY_STYLES = [
    *("--algo=styles", "--hidden-units=16", "--rank=3", "--group-steps=6", "--learning-rate=1e-2"),
    *("--groups-per-update=8", "--learner-threads=1", "--device=cpu"),
]
TINY_CURIOSITY = [
    *("--algo=curiosity", "--env=fixtures:Lottery-v0", "--hidden-units=64", "--lstm-units=64"),
    *("--streams=16", "--window-steps=4", "--model-learning-rate=3e-3", "--rollout-steps=4"),
    *("--collect-episodes=100", "--model-updates=100", "--controller-steps=1500", "--passes=1"),
    *(
        "--frame-size=36",
        "--learning-rate=1e-2",
        "--segment-steps=8",
        "--learner-threads=1",
        "--device=cpu",
    ),
]


def keywords(flags):
    """The same settings, as the Python API takes them."""
    pairs = (flag.removeprefix("--").split("=") for flag in flags)
    return {name.replace("-", "_"): value for name, value in pairs}
