import pytest

from playfield.actors.config import EnvConfig

from doom_mods import BASIC, HEADER, HEALTH, START, pk3, wad


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds a scenario and its mods. It has a space in its name and is not the working folder."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my maps"
    (folder / "more mods" / "unpacked").mkdir(parents=True)
    mod = wad((b"DEHACKED", HEADER + HEALTH))
    contents = {
        "basic.wad": BASIC,
        "mod.wad": mod,
        "more mods/a mod.wad": mod,
        "more mods/unpacked/dehacked.txt": HEADER + HEALTH,
        "other.wad": wad((b"DEHACKED", HEADER + b"Misc 0\nInitial Health = 12\n\n")),
        "patch.deh": HEADER + HEALTH,
        "patch.bex": HEALTH,
        "including.deh": HEADER + b"include patch.deh\n",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    pk3(folder / "mod.pk3", {"dehacked.txt": HEADER + HEALTH})
    return folder


@pytest.fixture
def cfg(folder):
    def write(lines, encoding="utf-8"):
        (folder / "mine.cfg").write_bytes((START + lines).encode(encoding))
        return EnvConfig(env=str(folder / "mine.cfg"))

    return write
