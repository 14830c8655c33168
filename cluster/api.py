"""These are the functions of `import playfield`. They return values, raise errors, and print only
when asked to. The command line is a thin layer over them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from playfield.cluster.backends.signals import passing_on_signals
from playfield.cluster.caller import Callback, Caller
from playfield.cluster.grid.axes import single_run
from playfield.cluster.metrics.loggers import Logger
from playfield.cluster.program import present_command, started_by
from playfield.cluster.run.result import Run
from playfield.cluster.run.saved import read_config_file
from playfield.cluster.tasks.evaluate import RunEvaluation, evaluate_run
from playfield.cluster.tasks.record import record_run
from playfield.cluster.tasks.train import resume_run, train_run
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.build import left_to_the_env
from playfield.replay.common.errors import InputError
from playfield.replay.common.text import storable
from playfield.replay.common.trust import is_trusting, trusting

if TYPE_CHECKING:
    import torch

    from playfield.actors.agent import Agent
    from playfield.cluster.report import Report
    from playfield.replay.datasets.reader import Dataset

Place = str | os.PathLike[str]  # a folder or a URI


def train(
    algo: str | type | None = None,
    *,
    out: Place | None = None,
    config: Place | Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    loggers: Sequence[Logger] = (),
    verbose: bool = False,
    trust: bool = False,
    **settings: Any,
) -> Run:
    """Train a new run, and return it.

    Args:
        algo: A built-in algorithm's name, `module:Class`, or a subclass of `Algorithm`.
        out: The run's folder or URI, which must be unused. By default it is a new one in `runs/`.
        config: A YAML file or a dict, such as `run.config`, which the keywords override.
        callback: Called with each line of metrics. If it returns False, the run ends early.
        loggers: Further `Logger`s, which are closed at the end.
        verbose: Print what the command line would.
        trust: Let someone else's run or dataset run the code that it names.
        **settings: Any flag of the command line, with underscores: `learning_rate=1e-4`.
    """
    with _call(trust), closing(_caller(verbose, callback, loggers)) as caller:
        settings = single_run(_given(algo, config, settings))
        with _called_as("train", settings | {"out": out}):
            return Run(train_run(settings, None if out is None else _place(out), caller).place)


def grid(
    algo: str | type | Sequence[str | type] | None = None,
    *,
    out: Place | None = None,
    config: Place | Mapping[str, Any] | None = None,
    verbose: bool = False,
    trust: bool = False,
    **settings: Any,
) -> list[Run]:
    """Train every combination of the settings that are lists, and return the runs.

    The same call goes on with whatever is not finished. The arguments are those of `train`.

    Args:
        out: The grid's folder or URI. By default it is in `runs/`, and named after the settings.
        **settings: Each is a value or a list, as in `n_step=[1, 3, 6], seed=range(3)`.
    """
    from playfield.cluster.grid.runner import run_grid

    place = None if out is None else _place(out)
    with _call(trust):
        settings = _given(algo, config, settings)
        with _called_as("grid", settings | {"out": out}):
            places = run_grid(settings, place, Terminal(quiet=not verbose))
    return [Run(each) for each in places]


def resume(
    run: Run | Place,
    *,
    checkpoint: str = "latest",
    reschedule: bool = False,
    update_code: bool = False,
    callback: Callback | None = None,
    loggers: Sequence[Logger] = (),
    verbose: bool = False,
    trust: bool = False,
    **settings: Any,
) -> Run:
    """Go on with a run, and return it. The other arguments are those of `train`.

    Args:
        checkpoint: `latest`, `best`, or the name of a folder in the run's `checkpoints/`.
        reschedule: Set the learning rate as if the run had always had its new budget.
        update_code: Use the plug-ins' files as they are now, and not the run's own copy.
        **settings: A new total of `steps` or `minutes`, or where to run, such as `inline=True`.
    """
    with _call(trust), closing(_caller(verbose, callback, loggers)) as caller:
        options = {"checkpoint": checkpoint, "reschedule": reschedule, "update_code": update_code}
        with _called_as("resume", {"run": _place(run)} | options | settings):
            resume_run(_place(run), checkpoint, settings, caller, reschedule, update_code)
        return Run(_place(run))


def evaluate(
    run: Run | Place,
    *,
    episodes: int = 30,
    seed: int = 0,
    checkpoint: str = "latest",
    video: Place | None = None,
    watch: bool = False,
    verbose: bool = False,
    trust: bool = False,
    **settings: Any,
) -> RunEvaluation:
    """Score a run's agent on whole episodes, in this process.

    Args:
        seed: Picks the episodes.
        video: An .mp4 file for the first episode.
        watch: Show the episodes in a window.
        **settings: The algorithm's settings of play, such as DT-RWKV's `target_return`.
    """
    terminal = Terminal(quiet=not verbose)
    film = None if video is None else Path(video)
    with _call(trust):
        return evaluate_run(
            _place(run), checkpoint, episodes, seed, film, watch, settings, terminal
        )


def record(
    run: Run | Place,
    out: Place,
    *,
    episodes: int = 100,
    seed: int = 0,
    checkpoint: str = "latest",
    verbose: bool = False,
    trust: bool = False,
    **settings: Any,
) -> "Dataset":
    """Have a run's agent play as it does in `evaluate`, and return the new dataset at `out`.

    Args:
        **settings: The algorithm's settings of play, and `inline`, `address`, `nodes` or `actors`.
    """
    from playfield.replay.datasets.reader import Dataset

    terminal = Terminal(quiet=not verbose)
    with _call(trust):
        record_run(_place(run), checkpoint, _place(out), episodes, seed, settings, terminal)
    return Dataset(_place(out), verify=False)


def load(
    run: Run | Place,
    *,
    checkpoint: str = "latest",
    device: "str | torch.device" = "cpu",
    seed: int = 0,
    trust: bool = False,
    **settings: Any,
) -> "Agent":
    """Return a run's agent, in fp32.

    Args:
        seed: Seeds the agent's random choices.
        **settings: The algorithm's settings of play, such as Styles' `style`.
    """
    from playfield.cluster.tasks.load import load_agent

    with _call(trust):
        return load_agent(_place(run), checkpoint, device, seed, settings)


def report(
    runs: Run | Place | Iterable[Run | Place],
    *,
    out: Place = "report.html",
    baselines: Place | None = None,
    verbose: bool = False,
) -> "Report":
    """Compare runs on one page, and write its figures and tables to a folder beside it.

    Args:
        runs: One or more runs, grids, or folders of either.
        out: The page, an .html file.
        baselines: A CSV file of published scores to draw beside the runs'.
    """
    from playfield.cluster.report import write_report

    several = runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    if not (places := [_place(each) for each in several]):
        raise InputError("a report needs at least one run")
    published = None if baselines is None else Path(_place(baselines))
    return write_report(places, Path(_place(out)), published, Terminal(quiet=not verbose))


def export_onnx(
    run: Run | Place,
    out: Place,
    *,
    checkpoint: str = "latest",
    greedy: bool = False,
    verbose: bool = False,
    trust: bool = False,
    **settings: Any,
) -> Path:
    """Write a run's agent to the ONNX file `out`, and return its path.

    Args:
        greedy: Always take the best action, where the agent would draw one.
        **settings: The algorithm's settings of play, which are fixed in the file.
    """
    from playfield.cluster.tasks.export_onnx import export_run

    terminal = Terminal(quiet=not verbose)
    with _call(trust):
        return export_run(_place(run), checkpoint, _place(out), greedy, settings, terminal)


@contextmanager
def _call(trust: bool) -> Iterator[None]:
    with trusting(trust or is_trusting()), passing_on_signals():
        yield


def _called_as(function: str, keywords: Mapping[str, Any]) -> AbstractContextManager[None]:
    """A program's own arguments may hold secrets, so its run records only the call."""
    values = {n: os.fspath(v) if isinstance(v, os.PathLike) else v for n, v in keywords.items()}
    arguments = ", ".join(f"{name}={value!r}" for name, value in storable(values).items())
    return started_by(present_command() or f"playfield.{function}({arguments})")


def _given(
    algo: object, config: Place | Mapping[str, Any] | None, keywords: dict[str, Any]
) -> dict[str, Any]:
    """Lay the keywords over the settings of a file or a dict."""
    if algo is not None:
        keywords = keywords | {"algo": algo}
    if isinstance(config, Mapping):
        return left_to_the_env(config) | keywords
    return keywords if config is None else read_config_file(Path(config), keywords) | keywords


def _caller(verbose: bool, callback: Callback | None, loggers: Sequence[Logger]) -> Caller:
    if callback is not None and not callable(callback):
        raise InputError("callback should be a function, which takes a dict of metrics")
    if not isinstance(loggers, Sequence) or not all(isinstance(each, Logger) for each in loggers):
        raise InputError("loggers should be a list of instances of playfield.Logger")
    return Caller(Terminal(quiet=not verbose), callback, loggers)


def _place(place: Run | Place) -> str:
    if isinstance(place, Run):
        return place.place
    if not isinstance(place, str | os.PathLike):
        raise InputError(f"{place!r} is neither a Run, a path nor a URI")
    return os.path.expanduser(place)
