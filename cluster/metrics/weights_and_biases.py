"""With `--wandb`, a run's settings, metrics and videos also go to Weights & Biases."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from typing_extensions import override

from playfield.cluster.metrics.loggers import Logger
from playfield.cluster.metrics.names import grouped
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import read_record
from playfield.cluster.run.provenance import Stretch
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError, PlayfieldError, describe
from playfield.replay.common.text import shareable

UPLOAD_SECONDS = 120  # to wait at the end; `wandb sync` can send the rest
_SERVICE = "WANDB_SERVICE"  # which is set while W&B's helper process runs


def check_wandb(config: Config) -> None:
    """Refuse a run that could not log to its project, before anything starts."""
    if config.wandb is None:
        return
    if find_spec("wandb") is None:
        raise InputError("--wandb needs the `wandb` package: pip install wandb")
    import wandb

    with _leaving_no_service(), _blaming_wandb(config):
        is_online = wandb.setup().settings.mode not in ("offline", "disabled", "dryrun")
        if is_online and wandb.run is None and not wandb.login(prompt=False):
            raise InputError("log in with `wandb login`, or set WANDB_MODE=offline")


@contextmanager
def wandb_logger(
    config: Config, run: RunFolder, stretch: Stretch, say: Callable[[str], None]
) -> Iterator[Logger]:
    """Yield the logger of this stretch. Every stretch of a run has the same id in W&B."""
    if config.wandb is None:
        yield Logger()
        return
    import wandb

    shared = shareable(config.model_dump())
    files = run.path / "wandb"
    entity, _, project = config.wandb.rpartition("/")
    settings = wandb.Settings(
        silent=True,
        console="off",
        x_disable_meta=True,  # which would send the command line, with any passwords in it
        symlink=False,
        finish_timeout=UPLOAD_SECONDS,
    )
    with _copied_at_last(run), _leaving_no_service():
        with _blaming_wandb(config):
            theirs = wandb.init(
                entity=entity or None,
                project=project,
                id=read_record(run).id,
                resume="allow",
                name=run.full_place.partition("?")[0].rstrip("/").rpartition("/")[2],
                group=shared["name"],
                config=shared | {"provenance": stretch.model_dump()},
                allow_val_change=True,
                dir=run.path.absolute(),
                reinit="create_new",
                settings=settings,
            )
        # It links to its own log even so, and a run with a link out of its folder needs --trust.
        for link in filter(Path.is_symlink, files.rglob("*")):
            link.unlink()
        is_offline = theirs.settings.mode == "offline"
        say(f"Logging to W&B, {f'offline in {files}' if is_offline else f'at {theirs.url}'}")
        logger = _WandbLogger(theirs, config, sum(1 for _ in run.metrics()), say)
        try:
            yield logger
        finally:
            logger.finish(run.summary())


class _WandbLogger(Logger):
    """W&B's own step must rise, so it counts lines, and the charts are drawn against ours."""

    def __init__(
        self, theirs: Any, config: Config, earlier_lines: int, say: Callable[[str], None]
    ) -> None:
        self._theirs = theirs
        self._axis = "updates" if config.offline else "env_steps"
        self._line = max(theirs.step, earlier_lines)  # offline, W&B does not know of those
        self._say = say
        self._has_failed = False
        theirs.define_metric("*", step_metric=self._axis)

    @override
    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        with self._outlasting_errors():
            position = {self._axis: step, "seconds": scalars["seconds"]}
            self._theirs.log(grouped(scalars) | position, step=self._line)
            self._line += 1

    @override
    def video(self, path: Path) -> None:
        import wandb

        with self._outlasting_errors():  # it joins the line of its evaluation, which is still open
            video = wandb.Video(str(path), format="mp4")
            self._theirs.log({"eval/video": video}, step=self._line - 1)

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Give W&B the run's result, and wait for the upload."""
        with self._outlasting_errors():
            self._theirs.summary.update({name: summary.get(name) for name in ("status", "score")})
            self._theirs.finish(exit_code=int(summary.get("status", "failed") == "failed"))

    @contextmanager
    def _outlasting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the run's own files have everything
            if not self._has_failed:
                self._say(f"W&B failed, and the run goes on: {describe(error)}")
            self._has_failed = True


@contextmanager
def _copied_at_last(run: RunFolder) -> Iterator[None]:
    """W&B's files are whole only after the run's own last copy to its URI."""
    try:
        yield
    finally:
        with suppress(OSError, PlayfieldError):  # that copy has said what is wrong
            run.sync()


@contextmanager
def _blaming_wandb(config: Config) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"wandb = {config.wandb!r}: {describe(error)}") from error


@contextmanager
def _leaving_no_service() -> Iterator[None]:
    """End W&B's helper process afterwards, unless the calling program was using it already."""
    import wandb

    is_callers = _SERVICE in os.environ
    try:
        yield
    finally:
        if not is_callers:
            wandb.teardown()
