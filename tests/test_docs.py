"""The manual's examples run, and its links, flags and names exist.

Each page in `RUN` is followed as a reader would: its `sh` and `python` blocks run in order, in an
empty folder. There are two special cases.

- A block right after `<!-- not run: REASON -->` is skipped.
- A Python block that starts with `# NAME.py` is added to that file, and is not run by itself.
"""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import pytest

import playfield
from playfield.cluster.cli.commands import COMMANDS
from playfield.learners.core.registry import ALGORITHMS

from helpers import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
RUN = [ROOT / "README.md", *sorted(DOCS.glob("custom-*.md"))]
RUN += [DOCS / f"{name}.md" for name in ("tutorial", "using-an-agent", "plugins", "metrics", "api")]
RUN += [DOCS / f"{name}.md" for name in ("datasets", "wkv", "onnx")]

# These replace what the examples ask for, so that each call takes about a second.
BRIEF = {"inline": True, "envs_per_actor": 2, "learner_threads": 1, "eval_episodes": 1}
LIMITS = {
    "train": BRIEF | {"steps": 200, "max_episode_steps": 40, "video": False},
    "resume": {"steps": 600},
    "evaluate": {"episodes": 2},
    "record": {"episodes": 4, "inline": True},
}
# The docs also show the flags of Prometheus, of the benchmarks and of their peers.
OTHER_PROGRAMS = re.compile(
    r"(?ms)^prometheus .*?$|`python -m benchmarks.*?`|<!-- [\w-]+ -->.*?-->"
)
FENCE = re.compile(r"(?ms)(<!-- not run: [^\n]+ -->\n)?^```(\w*)\n(.*?)^```$")


class Block(NamedTuple):
    language: str
    text: str
    file: str | None


def blocks_of(page):
    for skipped, language, text in FENCE.findall(page.read_text()):
        if not skipped and language in ("sh", "python"):
            named = re.match(r"# (\w+\.py)\n", text)
            yield Block(language, text[named.end() :] if named else text, named and named[1])


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def name_of(page):
    return page.name


@pytest.fixture
def brief(monkeypatch):
    """Limit the API's calls, which the command line makes too."""

    def limited(function, limits):
        return lambda *args, **options: function(*args, **options | limits)

    for name, limits in LIMITS.items():
        monkeypatch.setattr(playfield, name, limited(getattr(playfield, name), limits))


@pytest.mark.parametrize("page", RUN, ids=name_of)
def test_the_examples_run(page, cli, brief, tmp_path):
    sys.path.insert(0, str(tmp_path))  # as for a script or a notebook in that folder
    variables = {"__name__": "__main__"}
    try:
        for block in blocks_of(page):
            if block.file:
                with open(block.file, "a") as file:
                    file.write(block.text)
            elif block.language == "python":
                exec(compile(block.text, page.name, "exec"), variables)
            else:
                for line in block.text.splitlines():
                    run_command(cli, line)
    finally:
        for file in tmp_path.glob("*.py"):
            sys.modules.pop(file.stem, None)


def run_command(cli, line):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "playfield", line
    try:
        code, _, stderr = cli(*arguments)
    except SystemExit as stop:  # which is how argparse ends --version
        code, stderr = stop.code, ""
    assert code == 0, f"{line}\n{stderr}"


def test_the_search_stops_bad_trials_and_leaves_their_runs_saved(tmp_path):
    shutil.copy(DOCS / "examples" / "search.py", tmp_path)
    # On one core the trials take turns, so the one that learns nothing has a rival to lose to.
    script = """
import os
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
from ray import tune
from search import search
space = {"learning_rate": tune.grid_search([1e-3, 1e-9]), "rollout_steps": 16, "eval_episodes": 5}
results = search(space, trials=1, steps=8_000)
print(results.num_errors, results.get_best_result().config["learning_rate"])
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["0 0.001"], done.stdout + done.stderr
    runs = map(playfield.Run, (tmp_path / "runs" / "search").iterdir())
    bad, good = sorted(runs, key=lambda run: run.config["learning_rate"])
    assert (bad.summary["status"], good.summary["status"]) == ("stopped", "finished")
    assert bad.checkpoints and bad.summary["score"] < good.summary["score"]


def test_the_pages_show_each_example_file_whole():
    shown = defaultdict(list)
    for block in (block for page in PAGES for block in blocks_of(page)):
        shown[block.file] += filter(None, block.text.splitlines())
    for example in (DOCS / "examples").glob("*.py"):
        assert shown[example.name] == list(filter(None, example.read_text().splitlines()))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_source_paths_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link
    folders = "actors|benchmarks|cluster|kernels|learners|replay|tests"
    for path in re.findall(rf"`((?:{folders})/[\w./]*)`", prose_of(page)):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_flag_is_in_some_commands_help(cli, capsys, monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "examples")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    algorithms = [*ALGORITHMS, "pqn:PQN", "my_loss:ConservativeRainbow"]
    helps = ""
    for command in [*COMMANDS, "export onnx", *(f"--algo={name}" for name in algorithms)]:
        with suppress(SystemExit):
            helps += cli(*command.split(), "--help")[1]
        helps += capsys.readouterr().out
    for module in ("pqn", "my_loss"):
        del sys.modules[module]
    known = set(re.findall(r"(?m)^  (?:-h, )?--([\w-]+)", helps))
    known |= {f"no-{flag}" for flag in re.findall(r"(?m)^  --([\w-]+) \[BOOL\]", helps)}
    for page in PAGES:
        flags = re.findall(r"(?<![\w-])--([a-z][\w-]*)", OTHER_PROGRAMS.sub("", page.read_text()))
        assert set(flags) - known == set(), page.name


@pytest.mark.parametrize("name", playfield.__all__)
def test_the_api_page_has_every_public_name(name):
    page = (DOCS / "api.md").read_text()
    assert re.search(rf"(?m)^### {name}$|`{name}`", page)
    if inspect.isfunction(function := getattr(playfield, name)):
        signature = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        assert f"\n{name}{inspect.Signature(bare)}\n".replace("'", '"') in page
