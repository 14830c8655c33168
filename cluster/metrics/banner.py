"""A run says what it is about to do before it trains."""

from collections.abc import Iterator

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.settings import Mark
from playfield.cluster.driver.evaluations import interim_episodes_of, interval_of
from playfield.cluster.driver.placement import Plan
from playfield.cluster.driver.workers import SharedData
from playfield.cluster.run.experiment import Experiment
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.from_dataset import FROM_THE_DATA
from playfield.learners.core.checkpoint import Checkpoint, Counters
from playfield.learners.core.config.composed import Config
from playfield.learners.core.registry import algorithm_of
from playfield.replay.common.stores import local_path
from playfield.replay.datasets.dataset import DatasetFolder


def banner(
    experiment: Experiment,
    plan: Plan,
    run: RunFolder,
    data: SharedData,
    device: str,
    checkpoint: Checkpoint | None,
) -> Iterator[str]:
    """Yield the lines that describe the run's folder, budget, data and workers."""
    config = experiment.config
    budget = [f"{config.steps:,} {config.unit}"] if config.steps else []
    budget += [f"{config.minutes:g} minutes"] if config.minutes else []
    yield f"Run folder: {run.path}" + (f", copied to {run.place}" if run.mirror else "")
    yield (
        f"{config.algo} on {config.env}, preset {config.preset}, seed {config.seed}, "
        f"for {' or '.join(budget)}"
    )
    yield from _data_lines(config, experiment.spec)
    yield from experiment.prepared.remarks
    if experiment.initial and not checkpoint:
        yield from experiment.initial.remarks
    if config.marked(Mark.PLAY):
        yield f"Plays with {config.play_summary()}"
    envs = config.envs_per_actor * plan.on_gpu.width
    players = f"{plan.actors} actor(s) x {envs} envs, {plan.shards} shard(s), "
    learners = f"{config.learners} learner(s) on {device}"
    yield players + learners if plan.actors else learners
    if plan.on_gpu.count:
        yield f"{min(plan.on_gpu.count, plan.actors)} actor(s) infer on the GPU"
    if plan.max_actors > plan.actors:
        yield f"Up to {plan.max_actors - plan.actors} more actor(s) will start if the learner waits"
    yield (
        f"Saving every {config.save_every_minutes:g} minutes, with {config.eval_episodes} "
        "evaluation episodes; Ctrl-C saves and exits"
    )
    if interval := interval_of(config):
        episodes = interim_episodes_of(config)
        yield f"Evaluating every {interval:,} {config.unit}, on {episodes} episode(s)"
    if data.record_place:
        yield f"Recording the episodes to {data.record_place}"
    if checkpoint:
        done = config.position(checkpoint.manifest.counters)
        yield f"Resuming from {checkpoint.path}, at {done:,} {config.unit}"
    elif config.parent:
        yield f"Fine-tuning the latest checkpoint of {config.parent}"


def remarks_on_schedules(done: Counters) -> Iterator[str]:
    """Say where the learning rate goes on from, if the budget has changed."""
    if done.schedule_start != done.budget_start:
        yield (
            f"The learning rate was {done.schedule_start:.0%} through its schedule when the budget "
            "changed, and goes on from there; --reschedule fits it to the new budget"
        )


def _data_lines(config: Config, spec: EnvSpec) -> Iterator[str]:
    if config.dataset_place:
        dataset = DatasetFolder(local_path(config.dataset_place))
        training, held_out = dataset.split(config.selection)
        returns = [each.entry.total_reward for each in training if not each.entry.unfinished]
        steps = sum(each.entry.steps for each in training)
        kind = "clipped returns" if dataset.header.clipped_rewards else "returns"
        span = f"{kind} from {min(returns):g} to {max(returns):g}" if returns else "no known return"
        yield (
            f"Dataset: {len(training):,} episodes, {steps:,} steps of {config.dataset_place}, with "
            f"{span}; {len(held_out):,} more are held out"
        )
        if spec.is_atari and dataset.header.env and "frame_skip" not in dataset.header.protocol:
            yield (
                "Playfield 0.1.0 recorded that dataset without the Atari protocol, which the agent "
                "now plays under; record it again for the two to match"
            )
        yield from config.remarks_on(returns)
        for name, wished in algorithm_of(config).preset(config.preset).items():
            fixed = name in FROM_THE_DATA - {"env"}
            if fixed and (actual := getattr(config, name)) not in (wished, None):
                yield f"The dataset has {name} {actual}, in place of the preset's {wished}"
