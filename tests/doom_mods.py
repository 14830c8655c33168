"""Small ViZDoom mods are built here, and played."""

import struct
import zipfile
from contextlib import closing
from pathlib import Path

import vizdoom

from playfield.actors.envs.doom.env import DoomEnv

BUNDLED = Path(vizdoom.scenarios_path)
BASIC = (BUNDLED / "basic.wad").read_bytes()
START = """doom_scenario_path = basic.wad
living_reward = -1
available_buttons = { MOVE_LEFT }
available_game_variables = { HEALTH AMMO2 }
"""
HEADER = b"Patch File for DeHackEd v3.0\nDoom version = 21\nPatch format = 6\n\n"
HEALTH = b"Misc 0\nInitial Health = 61\n\n"
ALIAS = b'alias viz_override_player "logfile written"\n'


def wad(*lumps):
    body, directory = b"", b""
    for name, content in lumps:
        directory += struct.pack("<II8s", 12 + len(body), len(content), name)
        body += content
    return struct.pack("<4sII", b"PWAD", len(lumps), 12 + len(body)) + body + directory


def pk3(path, entries):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def basic_lumps():
    count, start = struct.unpack_from("<4xII", BASIC)
    entries = struct.iter_unpack("<II8s", BASIC[start : start + 16 * count])
    return [(name, BASIC[at : at + size]) for at, size, name in entries]


def health(config):
    with closing(DoomEnv(config)) as env:
        return env.reset(seed=0)[0]["variables"][0]


def episode(config, action=0):
    """Return the steps of one episode as (screen, reward, terminated, truncated)."""
    with closing(DoomEnv(config)) as env:
        env.reset(seed=0)
        steps = []
        while not steps or not any(steps[-1][2:]):
            obs, *outcome, _ = env.step(action)
            steps.append((obs["screen"], *outcome))
            assert len(steps) < 2000
        return steps
