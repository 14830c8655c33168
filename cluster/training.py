"""One stretch of training, from starting the workers to the summary."""

import os
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from actors.evaluation import Evaluation
from actors.interfaces import EnvSpec
from actors.recording import header_of, recording
from cluster.backend import Backend, InlineBackend, Resources, this_machine
from cluster.curve import plot_curve
from cluster.driver import Driver
from cluster.embedded import embedded_ray
from cluster.judge import Judge
from cluster.monitor import Monitor, Terminal
from cluster.origins import data_line, parent_of
from cluster.pace import make_pace
from cluster.placement import Plan, make_plan
from cluster.run_folder import RunFolder
from cluster.workers import Workers
from learners.checkpoint import Checkpoint, Counters
from learners.config import RunConfig
from learners.registry import ALGORITHMS
from replay.errors import InputError, PlayfieldError, describe

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def cluster_address(config: RunConfig) -> str | None:
    """The cluster to join, if any. Ray sets RAY_ADDRESS for a submitted job."""
    return None if config.inline else config.address or os.environ.get("RAY_ADDRESS")


@contextmanager
def open_backend(
    config: RunConfig, terminal: Terminal, check_fit: Callable[[Resources], object]
) -> Iterator[Backend]:
    """`check_fit` refuses what this machine cannot hold, before the wait for an embedded Ray."""
    if config.inline:
        yield InlineBackend()
        return
    with ExitStack() as stack:
        address = joined = cluster_address(config)
        if address is None:
            check_fit(this_machine(int(config.device == "cuda")))  # only Ray knows about GPUs
            terminal.print("Starting Ray")
            address = stack.enter_context(embedded_ray())
        from cluster.ray_backend import connect

        backend = stack.enter_context(connect(address, embedded=not joined))
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has just set its own
        if backend.dashboard:
            command = shlex.join([str(Path(sys.executable).with_name("ray")), "get-auth-token"])
            terminal.print(f"Dashboard: http://{backend.dashboard}")
            terminal.print(f"  log in with the token that this prints: {command}")
        yield backend


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM for the loop to act on. A third ends the wait: wrappers such as
    `make` and `timeout` can deliver one signal twice."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 2:
            raise KeyboardInterrupt

    previous = [signal.signal(number, note) for number in SIGNALS]
    try:
        yield received
    finally:
        for number, handler in zip(SIGNALS, previous, strict=True):
            signal.signal(number, handler)


def run_training(
    config: RunConfig,
    spec: EnvSpec,
    frame_bytes: float,
    backend: Backend,
    run: RunFolder,
    terminal: Terminal,
    resuming: bool = False,
    checkpoint: Checkpoint | None = None,
) -> int:
    """Returns the exit code. To resume, the caller holds the run's lock."""
    needs = ALGORITHMS[config.algo].needs(config, spec)
    plan = make_plan(config, needs, frame_bytes, backend.nodes())
    # A saved replay needs as many shards.
    config = config.model_copy(update={"shards": plan.shards or None})
    counters = checkpoint.manifest.counters.model_copy() if checkpoint else Counters()
    pace = make_pace(config, needs, plan.actors, counters, plan.most_updates_per_call)
    with ExitStack() as stack:
        if config.record:
            header = header_of(config, spec, f"{config.algo} training, seed {config.seed}")
            dataset = stack.enter_context(recording(config.record, header, resuming))
        workers = Workers(backend, config, spec, plan, counters)
        stack.callback(workers.close)
        learner = workers.wait_until_ready()
        weights = workers.restore(checkpoint) if checkpoint else None
        if not checkpoint and (parent := parent_of(config)):
            weights = workers.restore_learner(parent)
            terminal.print(f"Fine-tuning {parent.path}")
        if not resuming:  # made this late, a start that fails leaves no folder behind
            run.check_unused()
            stack.enter_context(run.lock())
        run.write_config(config)
        run.reset_reports(counters.seconds)
        if checkpoint:
            run.abandon_after(checkpoint)

        terminal.print(*_introduction(config, plan, run, learner), sep="\n")
        if config.record:
            state = "which has earlier ones" if dataset.parts() else "a new dataset"
            terminal.print(f"Recording finished games to {config.record}, {state}")
        if checkpoint:
            terminal.print(
                f"Resuming from {checkpoint.path}, at {config.position(counters):,} {config.unit}"
            )
        if config.steps and config.steps <= pace.warmup:
            terminal.print(f"Nothing is learned in the first {pace.warmup:,} steps, the warm-up")

        monitor = Monitor(config, counters, run, terminal)
        judge = Judge(config, workers, run, monitor)
        driver = Driver(config, backend, workers, pace, counters, run, judge, monitor)
        if weights is not None and plan.actors and (counters.updates or config.parent):
            driver.publish(weights)
        workforce = {"actors": plan.actors, "shards": plan.shards, "learner": learner}
        signals = stack.enter_context(_deferred_signals())
        try:
            with monitor.running():
                final = driver.train(interrupted=lambda: bool(signals))
                judge.result = None
                if not signals:
                    monitor.show("evaluating")
                    judge.start(final, film=config.video)
                while judge.futures() and not signals:
                    judge.take_in(backend.wait(judge.futures(), timeout=0.5))
        except Exception as error:
            raise _failure(run, error, _summary("failed", counters, None) | workforce) from error

        status = "interrupted" if signals else "finished"
        run.write_summary(_summary(status, counters, judge.result) | monitor.held_out | workforce)
        try:
            plot_curve(run, config)
        except ImportError as error:
            terminal.print(f"No learning curve: {error}")
        played = "" if config.offline else f"{counters.env_steps:,} steps and "
        terminal.print(
            f"{status.title()} at {played}{counters.updates:,} updates, "
            f"after {counters.seconds:,.0f} s of training. Saved {final.path}"
        )
        if status == "interrupted":
            program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else ["playfield"]
            terminal.print(f"To go on: {shlex.join([*program, 'resume', str(run.path)])}")
        return 128 + signals[0] if signals else 0


def _introduction(config: RunConfig, plan: Plan, run: RunFolder, learner: str) -> Iterator[str]:
    budget = [f"{config.steps:,} {config.unit}"] if config.steps else []
    budget += [f"{config.minutes:g} minutes"] if config.minutes else []
    yield f"Run folder: {run.path}"
    yield (
        f"{config.algo} on {config.env}, preset {config.preset}, seed {config.seed}, "
        f"for {' or '.join(budget)}"
    )
    if line := data_line(config):
        yield line
    if config.play_settings:
        yield f"Plays with {config.play_summary()}"
    players = f"{plan.actors} actor(s) x {config.envs_per_actor} envs, {plan.shards} shard(s)"
    yield f"{players}, learner on {learner}" if plan.actors else f"Learner on {learner}"
    yield (
        f"Saving every {config.save_every_minutes:g} minutes, with {config.eval_episodes} "
        "evaluation games; Ctrl-C saves and exits"
    )


def _summary(status: str, counters: Counters, evaluation: Evaluation | None) -> dict[str, Any]:
    training_score = fmean(counters.recent_scores) if counters.recent_scores else None
    return {
        "status": status,
        **counters.model_dump(exclude={"recent_scores", "incarnation", "weights_version"}),
        "score": evaluation.mean if evaluation else training_score,
        "training_score": training_score,
        "evaluation": evaluation and evaluation.as_json(),
    }


def _failure(run: RunFolder, error: Exception, summary: dict[str, Any]) -> PlayfieldError:
    """One line for the user; the traceback goes to the run folder."""
    cause = describe(error)
    try:
        run.error_file.write_text("".join(traceback.format_exception(error)))
        run.write_summary(summary | {"error": cause})
    except OSError:  # a full disk must not hide the cause
        return PlayfieldError(cause)
    kept = "the last checkpoint is kept" if run.checkpoint_names() else "no checkpoint was saved"
    kind = InputError if isinstance(error, InputError) else PlayfieldError
    return kind(f"{cause} ({kept}; details in {run.error_file})")
