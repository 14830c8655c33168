"""The `doctor` command checks what each machine can run."""

from playfield.cluster.cli.parser import Parser
from playfield.learners.core.config.composed import Config


def doctor(argv: list[str]) -> int:
    """Check the machines, and return 1 if any has a problem."""
    parser = Parser("doctor", "Check this machine, or every node of the cluster that it is in.")
    parser.add_settings(Config, ["address"])
    flags = parser.read(argv)
    from playfield.cluster.tasks import doctor

    return doctor.doctor(flags)
