"""An env set is one name for the games of a published benchmark."""

import re

_ATARI_5 = "BattleZone DoubleDunk NameThisGame Phoenix Qbert"  # Aitchison et al.
_ATARI_57 = """
    Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling
    Boxing Breakout Centipede ChopperCommand CrazyClimber Defender DemonAttack DoubleDunk Enduro
    FishingDerby Freeway Frostbite Gopher Gravitar Hero IceHockey Jamesbond Kangaroo Krull
    KungFuMaster MontezumaRevenge MsPacman NameThisGame Phoenix Pitfall Pong PrivateEye Qbert
    Riverraid RoadRunner Robotank Seaquest Skiing Solaris SpaceInvaders StarGunner Surround Tennis
    TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor YarsRevenge Zaxxon
"""
_ATARI_100K = """
    Alien Amidar Assault Asterix BankHeist BattleZone Boxing Breakout ChopperCommand CrazyClimber
    DemonAttack Freeway Frostbite Gopher Hero Jamesbond Kangaroo Krull KungFuMaster MsPacman Pong
    PrivateEye Qbert RoadRunner Seaquest UpNDown
"""

# The ids of v5 have sticky actions, and those of v4 have none.
ENV_SETS = {
    "atari5": [f"ALE/{game}-v5" for game in _ATARI_5.split()],
    "atari57": [f"ALE/{game}-v5" for game in _ATARI_57.split()],
    "atari100k": [f"{game}NoFrameskip-v4" for game in _ATARI_100K.split()],
}


def envs_in(name: object) -> list[str] | None:
    """Return the ids of the set with this name, if it is one. `Atari-5` names `atari5` too."""
    return ENV_SETS.get(re.sub(r"[\s_-]", "", name).lower()) if isinstance(name, str) else None
