"""These engine arguments are known to change only the game.

The engine's console can write any file and start programs, so whatever is not listed here needs
the user's trust. Values are checked too: a `;` in one starts another command, and a `$` reads a
variable.
"""

import re

from playfield.actors.envs.doom.arguments import NUMBER, Argument, without_set

_WORDS = re.compile(r"[\w .,:!?'()\[\]-]+")
# These are only read, and the engine is given the absolute path that was checked.
_DATA_FILES = {"-file", "-deh", "-bex", "-iwad", "+viz_bots_path"}
# No member of these families takes a number as a path, a program or a host.
_NUMERIC_FAMILIES = re.compile(r"\+(sv|compat|cl|r|am|hud|con|wi|bot|m|pf)_\w+", re.ASCII)
_NUMERIC = re.compile(
    r"""
    -(deathmatch|altdeath|nomonsters|fast|respawn|turbo|skill|warp|timer|avg|rngseed|ticrate)
    | -(nosound|nosfx|nomusic|nojoy|noidle|noautoload|nostartup|blockmap|numparticles)
    | -(width|height)
    | \+(timelimit|fraglimit|deathmatch|teamplay|teamdamage|skill|turbo|infighting|splashfactor)
    | \+(dmflags2?|alwaysapplydmflags|compatflags2?|compatmode|var_friction|var_pushers|dehload)
    | \+(freelook|lookspring|lookstrafe|invertmouse|mouse_sensitivity|use_mouse|use_joystick)
    | \+(autoaim|movebob|stillbob|wbobspeed|neverswitchonpickup|colorset|team|fov|telezoom)
    | \+(crosshair(force|grow|health|scale)?|screenblocks|st_scale|[rgb]?gamma|wipetype|transsouls)
    | \+(blood_fade_scalar|pickup_fade_scalar|paletteflash|displaynametags|chase_dist|chase_height)
    | \+(show_messages|show_obituaries|disableautosave|autosavecount|addrocketexplosion|allcheats)
    | \+(vid_(fps|vsync|maxfps|aspect|nowidescreen|forcesurface)|fullscreen)
    | \+snd_(efx|sfxvolume|musicvolume|channels|pitched|samplerate)
    | \+(god2?|buddha2?|noclip2?|notarget|fly|freeze|chase|removebots|puke|warp)
    | \+viz_(nocheat|respawn_delay|loop_map|spectator|override_player|cmd_filter|seed|debug|log)
    | \+viz_((afk|sync|connect)_timeout|am_scale|am_center|automap|automap_mode|objects|sectors)
    | \+viz_(render_(mode|corpses|flashes|all)|ignore_render_mode|noconsole|debug_instances)
    | \+viz_(notifications|notifications_tics|samp_freq|audio_tics|reset_audio_on_map_change)
    """,
    re.VERBOSE,
)
_NAMED = re.compile(
    r"""
    -bots
    | \+(name|color|gender|skin|playerclass|language|crosshaircolor|am_\w+color)
    | \+(map|give|take|summon|addbot|pukename)
    """,
    re.VERBOSE,
)
# The env sets the screen, window, sound and mode, so these never reach the engine.
_OVERRIDDEN = re.compile(
    r"\+viz_(screen_format|depth|labels|window_hidden|noxserver|nosound|soft_audio|async"
    r"|allow_input)"
)


def is_overridden(argument: Argument) -> bool:
    """Return whether the env sets this variable itself."""
    return bool(_OVERRIDDEN.fullmatch(without_set(argument).name))


def is_harmless(argument: Argument) -> bool:
    """Return whether this argument may be taken from a .cfg that anyone could have written."""
    name, values = without_set(argument)
    if name in _DATA_FILES:
        return True
    if _NAMED.fullmatch(name):
        return all(_WORDS.fullmatch(value) for value in values)
    if any(known.fullmatch(name) for known in (_NUMERIC, _NUMERIC_FAMILIES, _OVERRIDDEN)):
        return all(NUMBER.fullmatch(each) or each.lower() in ("true", "false") for each in values)
    return False
