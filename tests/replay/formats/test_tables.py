"""The tables of human play, as spreadsheets save them."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from playfield.replay.datasets.dataset import DatasetFolder

from helpers import read_dataset

HEADER = "frame_id,episode_id,score,duration(ms),unclipped_reward,action,gaze_positions"
IMPORT = "import", "atari-head", "qbert", "--out=data", "--frame-skip=1"
SCREEN = cv2.imencode(".png", np.zeros((210, 160, 3), np.uint8))[1].tobytes()


def write(text, first_frame=1):
    (folder := Path("qbert/1_AB_1_May-05")).mkdir(parents=True)
    for number in (first_frame, first_frame + 1):
        (folder / f"AB_1_{number}.png").write_bytes(SCREEN)
    folder.with_suffix(".csv").write_bytes(text.encode())


def with_rewards(delimiter, first, second):
    rows = [HEADER.split(",")]
    rows += [[f"AB_1_{n}", "0", "0", "50", r, "3", "null"] for n, r in ((1, first), (2, second))]
    return "\n".join(map(delimiter.join, rows))


TABLES = {
    "grouped": f'{HEADER}\nAB_1_1,0,0,"2,400",5,3,null\nAB_1_2,0,5,50,0,4,null',
    "padded": f'{HEADER}\nAB_1_1, 0, 0, "2,400" , 5, 3\nAB_1_2,0,5,50,0,4',
    "decimal comma": HEADER.replace(",", ";") + "\nAB_1_1;0;0;49,5;5,0;3;1,5\nAB_1_2;0;5;50;0;4",
    "tabs": HEADER.replace(",", "\t") + "\nAB_1_1\t0\t0\t2,400\t5\t3\nAB_1_2\t0\t5\t50\t0\t4",
    "note": f'note,{HEADER}\r\n"a; ""b"",\r\nc",AB_1_1,0,0,50,5,3\r\n,AB_1_2,0,5,50,0,4',
    "titles": f'sep=,\nTrial "1\n\nMay\n{HEADER}\nAB_1_1,0,0,50,5,3\nAB_1_2,0,5,50,0,4',
    "one column": f'"{HEADER}"\n"AB_1_1,0,0,""2,400"",5,3"\n"AB_1_2,0,5,50,0,4"',
    "long gaze": f'{HEADER}\nAB_1_1,0,0,"2,400",5,3,"{"80.5," * 50_000}"\nAB_1_2,0,5,50,0,4',
}


@pytest.mark.parametrize("form", TABLES)
def test_no_cell_moves_to_another_column(cli, form):
    write(TABLES[form])
    assert cli(*IMPORT)[::2] == (0, "")
    assert read_dataset("data")[0][1:3] == ([3, 4], [5, 0])


@pytest.mark.parametrize(
    ("delimiter", "cells", "rewards"),
    [
        (",", ('"1,200"', "0"), [1200, 0]),
        (",", ('"-1,200.50"', '"1,00,000"'), [-1200.5, 100_000]),
        (",", ('"1,200"', '"0,000"'), [1.2, 0]),
        (";", ("1,5", "1.200,0"), [1.5, 1200]),
        (";", ("1.200", "1.000.000"), [1200, 10**6]),
        (";", ("1,000", "0,000"), [1, 0]),
        (";", ("1\N{NO-BREAK SPACE}200", "1'300"), [1200, 1300]),
        ("\t", ("\N{MINUS SIGN}2", "1,2E+03"), [-2, 1200]),
    ],
)
def test_numbers_are_read_as_their_column_writes_them(cli, delimiter, cells, rewards):
    write(with_rewards(delimiter, *cells))
    assert cli(*IMPORT)[::2] == (0, "")
    assert read_dataset("data")[0][2] == rewards


@pytest.mark.parametrize(
    ("text", "naming"),
    [
        (with_rewards(";", "0", "1.200"), "line 3: unclipped_reward is '1.200', which could be"),
        (with_rewards("\t", "1,200", "0"), "line 2: unclipped_reward is '1,200', which could be"),
        (with_rewards(",", "1.200", "0"), "line 2: unclipped_reward is '1.200', which could be"),
        (with_rewards(";", "1,2,3", "0"), "line 2: unclipped_reward is '1,2,3'"),
        (with_rewards(",", '"1', "0"), "line 2: a quotation mark is not closed"),
        (with_rewards(",", "1", "0").replace("duration(ms)", "Action"), "column action twice"),
        (with_rewards(",", "2,400", "0"), "line 2 has a value too many"),
        (with_rewards(",", "2,400", "0").replace("null", "8,9"), "line 2 has a value too many"),
    ],
    ids=["point", "comma", "point among commas", "no number", "quote", "twice", "split", "gaze"],
)
def test_what_could_be_misread_is_refused(refuses, text, naming):
    write(text)
    refuses(*IMPORT, naming=naming)


def test_a_grouped_frame_number_is_read_whole(cli):
    write(with_rewards(";", "1", "2").replace("AB_1_1", "1.000").replace("AB_1_2", "1.001"), 1000)
    assert cli(*IMPORT)[0] == 0 and read_dataset("data")[0][2] == [1, 2]


def test_the_meta_data_keeps_its_columns(cli):
    write(with_rewards(",", "0", "0"))
    meta = 'Game Name,highest_score,Trial ID,load_trial\nqbert,"21,070",1,"1,034"'
    Path("qbert/meta_data.csv").write_text(meta)
    assert cli(*IMPORT)[0] == 0
    ((entry,),) = DatasetFolder(Path("data")).index().values()
    assert entry.family == "trial 1034"


def test_the_grand_challenge_reads_a_quoted_score_and_refuses_one_that_is_split(cli, refuses):
    for folder in ("all/trajectories/qbert", "all/screens/qbert/1"):
        Path(folder).mkdir(parents=True)
    Path("all/screens/qbert/1/0.png").write_bytes(SCREEN)
    table, command = Path("all/trajectories/qbert/1.txt"), ("import", "grand-challenge", "all")
    table.write_text("frame,reward,score,terminal,action\n0,0,1,000,0,3")
    refuses(*command, "--out=data", naming="1.txt, line 2: the value 3 lies beyond the columns")
    table.write_text(table.read_text().replace("1,000", '"1,000"'))
    assert cli(*command, "--out=data")[0] == 0 and read_dataset("data")[0][1] == [3]
    assert DatasetFolder(Path("data")).index().popitem()[1][0].score == 1000
