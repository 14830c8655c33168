from pathlib import Path

import numpy as np
import pytest

import playfield
from playfield.cluster.report.baselines import game_key, read_baselines
from playfield.cluster.report.humans import ATARI5_WEIGHTS, SCORES
from playfield.cluster.report.protocols import stated_rules

from fake_runs import Page, fake_run, points, without_drawing

HEADER = "agent,game,frames,score\n"


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "DQN,Pong,1000000,-20.5\nDQN,Pong,2000000,1234.5\n",
        "\ufeffScore, Frames ,ENV,Agent\r\n1234.5,2e6,pong,DQN\r\n,,\r\n\u221220.5,1M,PONG,dqn\r\n",
        "My title\n\nagent;game;frames;score\nDQN;Pong;1.000.000;-20,5\nDQN;Pong;2.000.000;1.234,5",
        HEADER + 'DQN,ALE/Pong-v5,"1,000,000",-20.5\nDQN,Pong,2000k,"1,234.5",\nDQN,Pong,3e6,\n',
        "agent\tgame\tframes\tscore\rDQN\tPong\t1e6\t-20.5\rDQN\tPong\t2e6\t1234.5\r",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, tmp_path):
    (tmp_path / "b.csv").write_bytes(text.encode())
    [baseline] = read_baselines(tmp_path / "b.csv")
    assert baseline.agent == "DQN"
    assert np.array(baseline.curve("PongNoFrameskip-v4")).tolist() == [[1e6, 2e6], [-20.5, 1234.5]]


@pytest.mark.parametrize(
    ("data", "naming"),
    [
        (None, "No such file"),
        (b"", "no column 'agent'"),
        (b"\xff\xfe\x00", "not UTF-8"),
        (b"x" * 10_000_001, "over 10 MB"),
        ("agent,game,steps,score\n", "no column 'frames'"),
        ("agent,game,frames,score,Score\n", "two columns 'score'"),
        (HEADER, "no scores"),
        (HEADER + "A,Pong,1,nan\n", "line 2 has score = 'nan'"),
        (HEADER + "A,Pong,1,1\n\nA,Pong,-1,1\n", "line 4 has frames = '-1'"),
        (HEADER + "A,Pong,1,1,234\n", "line 2 has more cells"),
        ('agent,game,frames,score,source\nA,Pong,1,1,"x\nA,Pong,2,2,y\n', "line 2 has a quote"),
        (HEADER + "A,,1,1\n", "line 2 has no game"),
        (HEADER + "A,Pong,1,1\nA,pong,1,2\n", "lines 2 and 3 give different scores"),
        (HEADER + 'A,Pong,1,"1,234"\n', "may be 1234 or 1.234"),
        (HEADER + "".join(f"A{n},Pong,1,1\n" for n in range(101)), "more than 100 agents"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_is_refused_before_any_run_is_read(data, naming, refuses):
    if data is not None:
        Path("b.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    refuses("report", "no-such-runs", "--baselines=b.csv", naming=naming)


@pytest.mark.parametrize(
    ("name", "game"),
    [
        ("Ms. Pac-Man", "ms_pacman"),
        ("Q*bert", "qbert"),
        ("\uff30ong", "pong"),
        ("Montezuma's Revenge", "montezuma_revenge"),
    ],
)
def test_a_game_may_be_named_as_papers_do(name, game):
    assert game_key(name) == game_key(game)


@pytest.mark.parametrize(
    ("protocol", "rules"),
    [
        ("sticky 0.25 and all 18 actions", {"sticky actions": "0.25", "action set": "all 18"}),
        ("No sticky actions; terminal on life loss", {"sticky actions": "0", "life signal": "yes"}),
        ("sticky actions (p=0.10), unclipped", {"sticky actions": "0.1", "reward clipping": "no"}),
        (
            "no life signal; training returns",
            {"life signal": "no", "scored on": "training episodes"},
        ),
        ("mean of 5 runs", {}),
    ],
)
def test_the_rules_in_a_published_protocol(protocol, rules):
    assert stated_rules(protocol) == rules


def test_baselines_are_drawn_as_far_as_the_runs_go_and_differences_are_named(cli):
    fake_run("run", 5, life_loss_ends_return=False)  # of 40,000 frames
    Path("b.csv").write_text(
        "agent,game,frames,score,protocol,source\n"
        + "".join(f"Near,Pong,{n}0000,{n},sticky 0.25,Paper table{n}\n" for n in (1, 3, 900))
        + "Far,Pong,200000000,21,no sticky actions; no life signal,Other\n"
        + "Elsewhere,Alien,10000,9999,,\n"
    )
    report = playfield.report("run", baselines="b.csv")
    assert points(report, "evaluation", "Near *") == [(10_000, 1), (30_000, 3)]
    assert {row["Line"] for row in report.tables["evaluation"]} == {"rainbow", "Near *"}
    scores = [(row["Agent"], row["Score"], row["Frames"]) for row in report.tables["scores"]]
    assert scores[1:] == [("Near *", 3, 30_000), ("Far", 21, 200_000_000)]
    assert [row["Source"] for row in report.tables["baselines"]] == ["Paper", "Other"]
    far, sticky = report.notices
    assert "long after" in far and far.endswith("Far.")
    assert sticky == "The protocol of Near differs from ours; sticky actions: 0.25 (ours: 0)."
    assert "sticky actions: 0.25 (ours: 0)" in Page().text and "Elsewhere" not in Page().text


@without_drawing
def test_the_atari5_estimate_stands_beside_the_published_one(cli):
    rows = [HEADER]
    for game in ATARI5_WEIGHTS:
        random, human = SCORES[game]
        fake_run(f"runs/{game}", human, env=f"ALE/{game.title().replace('_', '')}-v5")
        rows += [f"Half,{game},40000,{(random + human) / 2}\n"]
    Path("b.csv").write_text("".join(rows) + "Partial,Qbert,40000,1\n")
    report = playfield.report("runs", baselines="b.csv")
    power = sum(ATARI5_WEIGHTS.values())
    expected = {"rainbow": 101**power - 1, "Half": 51**power - 1}
    found = {row["Agent"]: row["Atari-5 (%)"] for row in report.tables["atari5"]}
    assert found == pytest.approx(expected)
    assert points(report, "atari5-curve", "rainbow")[-1] == pytest.approx(
        (40_000, found["rainbow"])
    )
