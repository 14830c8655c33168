"""A run ends by drawing its learning curve."""

from typing import Any

from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.composed import Config


def plot_curve(run: RunFolder, config: Config) -> None:
    """Write `curve.png`, with the scores and, for a run with no actors, the loss."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    rows = list(run.metrics())
    x, x_label = ("updates", "updates") if config.offline else ("env_steps", "environment steps")

    def draw(axes: Any, along: str, name: str, style: str, label: str) -> None:
        own = [row for row in rows if name in row]
        axes.plot([row[along] for row in own], [row[name] for row in own], style, label=label)

    figure = Figure(figsize=(7, 6 if config.offline else 4), layout="constrained")
    panels = figure.subplots(2 if config.offline else 1, sharex=True, squeeze=False)[:, 0]
    if config.offline:
        draw(panels[1], x, "loss", "-", "training")
        draw(panels[1], x, "held_out_loss", "o", "held out")
    else:
        draw(panels[0], x, "score", ".-", "training, recent episodes")
    draw(panels[0], f"eval_{x}", "eval_score", "o", "evaluation")
    panels[0].set_title(f"{config.algo} on {config.env}, seed {config.seed}", parse_math=False)
    panels[-1].set_xlabel(x_label)
    for axes, label in zip(panels, ("score", "loss"), strict=False):
        axes.set_ylabel(label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(run.path / "curve.png", dpi=120)
