"""The learning curve of a run."""

from cluster.run_folder import RunFolder
from learners.config import RunConfig


def plot_curve(run: RunFolder, config: RunConfig) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    rows = list(run.metrics()) if run.metrics_file.exists() else []
    training = [(row["env_steps"], row["score"]) for row in rows if "score" in row]
    evaluations = [
        (row["eval_env_steps"], row["eval_score"]) for row in rows if "eval_score" in row
    ]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for points, style, label in (
        (training, ".-", "training, recent games"),
        (evaluations, "o", "evaluation"),
    ):
        axes.plot([x for x, _ in points], [y for _, y in points], style, label=label)
    axes.set_title(f"{config.algo} on {config.env}, seed {config.seed}", parse_math=False)
    axes.set(xlabel="environment steps", ylabel="score")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(run.path / "curve.png", dpi=120)
