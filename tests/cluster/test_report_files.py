import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from playfield import InputError
from playfield.cluster.report.content import Column, Table, score_column
from playfield.cluster.report.latex import escaped, latex_text
from playfield.cluster.report.output import OutputFolder
from playfield.cluster.report.statistics import Estimate
from playfield.cluster.report.tables import csv_text, records

SCORE = Estimate(np.array(-1.25), np.array([-2.0, 3000.0]))
TABLE = Table("t", "T", "", [Column("=A"), score_column("Score")], [["-b", SCORE], ["c", None]])


def test_a_csv_file_has_whole_numbers_and_no_formulas():
    lines = csv_text(records(TABLE)).splitlines()
    assert lines == ["'=A,Score,Score low,Score high", "'-b,-1.25,-2.0,3000.0", "c,,,"]


def test_columns_of_one_name_are_both_kept():
    table = Table("t", "T", "", [Column("Env"), Column("Env")], [["a", "b"]])
    assert records(table) == [{"Env": "a", "Env'": "b"}]


def test_a_latex_table_has_rules_and_minus_signs():
    lines = latex_text(TABLE).splitlines()
    assert lines[2:6] == [r"\begin{tabular}{lr}", r"\toprule", r"=A & Score \\", r"\midrule"]
    assert lines[6] == r"-b & $-$1.2 {\scriptsize [$-$2.0, 3,000.0]} \\"


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        (r"\input{x} 5% a_b", r"\textbackslash{}input\{x\} 5\% a\_b"),
        ("[1] --seed", "{[}1] -{}-seed"),
        ("é λ 中\n", r"\'{e} \ensuremath{\lambda} U+4E2D\textbackslash{}n"),
    ],
)
def test_text_stays_text_in_latex(text, latex):
    assert escaped(text) == latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdfLaTeX is not installed")
@pytest.mark.parametrize("rows", [3, 100])
def test_a_table_of_any_text_compiles(rows, tmp_path):
    rng = np.random.default_rng(rows)
    alphabet = [chr(code) for code in (*range(0x180), *range(0x370, 0x400), 0x2013, 0x4E2D)]
    texts = ["".join(each) for each in np.array_split(rng.permutation(alphabet), rows - 2)]
    cells = [[text, SCORE] for text in ("[a", *texts, "*b")]
    (tmp_path / "t.tex").write_text(latex_text(Table("t", "a\nb", "", TABLE.columns, cells)))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,longtable}"
        r"\begin{document}\input{t}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-800:]


def write(tmp_path, **files):
    OutputFolder(tmp_path / "r.html").write({name: text.encode() for name, text in files.items()})


def contents(tmp_path):
    return {file.name: file.read_text() for file in tmp_path.glob("r-files/[!.]*")}


def test_an_earlier_reports_files_go_and_the_users_stay(tmp_path):
    write(tmp_path, stale="1", both="1")
    (tmp_path / "r-files" / "notes").write_text("mine")
    write(tmp_path, both="2", new="2")
    assert contents(tmp_path) == {"both": "2", "new": "2", "notes": "mine"}


@pytest.mark.parametrize("name", ["stale", "both", "new"])
def test_a_file_that_the_user_wrote_or_edited_is_never_lost(name, tmp_path):
    write(tmp_path, stale="1", both="1")
    (tmp_path / "r-files" / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name} is not as a report wrote it"):
        write(tmp_path, both="2", new="2")
    assert contents(tmp_path) == before


def test_a_report_that_was_stopped_half_way_does_not_block_the_next(tmp_path):
    write(tmp_path, a="1", c="1")
    with pytest.raises(OSError):
        write(tmp_path, **{"a": "2", "b": "2", "no/such": "2", "c": "2"})
    write(tmp_path, d="3")
    assert contents(tmp_path) == {"d": "3"}


def test_a_file_in_the_folders_place_is_refused_first(refuses):
    Path("report-files").write_text("mine")
    refuses("report", "no-such-runs", naming="report-files is not a folder")
