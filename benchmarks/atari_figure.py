"""The Atari benchmark's training curves are drawn here, beside published ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from playfield.cluster.report.baselines import read_baselines
from playfield.cluster.report.curves import Curve, binned, line_up, training_episodes
from playfield.cluster.run.folder import RunFolder

FRAMES_PER_STEP = 4
_COARSENESS = 2  # a bin of a report holds too few of these long episodes
_PUBLISHED_FRAMES = 4e6  # are shown at least, so that a short run has three points beside it


def _training_curve(run: RunFolder) -> Curve:
    steps = run.summary()["env_steps"] // 1000 * 1000  # a run passes its budget by a few
    episodes = training_episodes(run)
    bins = binned(episodes._replace(steps=episodes.steps.clip(max=steps)), _COARSENESS * steps)
    return Curve(FRAMES_PER_STEP * bins.steps, bins.score)


def draw_curves(runs: Mapping[str, Sequence[RunFolder]], baselines: Path, file: Path) -> None:
    """Draw a panel for each of six games, with the mean and the range of its runs."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    published = read_baselines(baselines)
    lines = {}
    for axes, (game, own) in zip(figure.subplots(2, 3).flat, runs.items(), strict=True):
        frames, scores = line_up([_training_curve(run) for run in own])
        (lines["Playfield"],) = axes.plot(frames / 1e6, scores.mean(1), "k", linewidth=2)
        axes.fill_between(frames / 1e6, scores.min(1), scores.max(1), color="k", alpha=0.15)
        for baseline in published:
            if curve := baseline.curve(game):
                near = curve.x <= max(frames[-1], _PUBLISHED_FRAMES)
                points = curve.x[near] / 1e6, curve.score[near]
                (lines[baseline.agent],) = axes.plot(*points, f".--C{baseline.number % 10}")
        axes.set(title=game, xlim=0)
    figure.supylabel("Score in training")
    for axes in figure.axes[3:]:
        axes.set_xlabel("Million frames")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, fontsize="small")
    figure.savefig(file, dpi=90)
