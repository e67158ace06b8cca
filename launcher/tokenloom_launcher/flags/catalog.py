"""Every flag that we know, and the ways in which its name may be written."""

import difflib
import functools
import tomllib
import typing
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files

from tokenloom_launcher.flags.aliases import ALIASES
from tokenloom_launcher.flags.kinds import Arity, BadFlag, Flag, NoEffect, Refused, SettingFlag, Spelling, Translated
from tokenloom_launcher.flags.values import parse_json
from tokenloom_launcher.log_levels import shows_requests
from tokenloom_launcher.settings import COMMANDS, Command, Settings, flag

MAX_NAMES_SHOWN = 5
TABLE_ARITIES = {"switches": Arity.SWITCH, "options": Arity.ONE, "lists": Arity.MANY}

CONFIG = Flag(("--config",), Arity.ONE)
HELP = Flag(("--help", "-h"), Arity.OPTIONAL)  # vLLM's users type --help=all

# Settings of `router` or of `shard` that the other accepts too, as it does other servers' flags that have no effect.
# Those of HTTPS are accepted only where they turn it off.
OF_THE_OTHER_HALF = {
    each.names[0]: each
    for each in [
        NoEffect(("--reasoning-parser",), Arity.ONE, "the router splits reasoning from the answer"),
        NoEffect(("--kv-cache-dtype",), Arity.ONE, "the shards keep the cache"),
        Refused(("--ssl-cert-reqs",), Arity.ONE, "a shard has no HTTP port", harmless=("0",)),
        Refused(("--enable-ssl-refresh",), Arity.SWITCH, "a shard has no HTTP port"),
    ]
}

TRANSLATED = [
    Translated(("--disable-custom-kernels",), Arity.SWITCH, "kernels", lambda _: "torch", "to `torch`"),
    Translated(("--disable-radix-cache",), Arity.SWITCH, "prefix_caching", lambda _: False, "to off"),
    Translated(("--is-embedding",), Arity.SWITCH, "task", lambda _: "embed", "to `embed`"),
    Translated(
        ("--language-model-only", "--disable-multimodal"),
        Arity.SWITCH,
        "limit_mm_per_prompt",
        lambda _: {"image": 0, "video": 0, "audio": 0},
        "to 0 for every kind",
    ),
    Translated(("--allowed-origins",), Arity.ONE, "cors_allow_origin", parse_json, "from a JSON list"),
    Translated(
        ("--media-url-max-file-size-mb",), Arity.ONE, "max_media_bytes", lambda text: f"{text}M", "from a size in MiB"
    ),
    *(
        Translated((name,), Arity.SWITCH, "log_requests", lambda _: False, "to off", is_advisory=True)
        for name in ("--disable-log-requests", "--disable-uvicorn-access-log")
    ),
    Translated(
        ("--uvicorn-log-level", "--log-level-http"),
        Arity.ONE,
        "log_requests",
        lambda level: None if shows_requests(level) else False,
        "to off, at `warning` and above",
        is_advisory=True,
    ),
    Translated(
        ("--disable-access-log-for-endpoints",), Arity.ONE, "log_quiet_paths", str, "to those paths", is_advisory=True
    ),
    Translated(
        ("--uvicorn-access-log-exclude-prefixes",),
        Arity.MANY,
        "log_quiet_paths",
        lambda prefixes: ",".join(f"{prefix}*" for prefix in prefixes),
        "to the paths that begin so",
        is_advisory=True,
    ),
]


def _setting_flag(name: str) -> SettingFlag:
    annotation = Settings.model_fields[name].annotation
    arity = Arity.ONE
    if annotation is bool:
        arity = Arity.SWITCH
    elif typing.get_origin(annotation) is list:
        arity = Arity.MANY
    elif name == "hf_token":  # without a value, vLLM's flag means the saved login, which is used anyway
        arity = Arity.OPTIONAL
    return SettingFlag((flag(name), *ALIASES.get(name, [])), arity, name)


def _read_table(file_name: str, kind: type[NoEffect | Refused]) -> Iterator[Flag]:
    """Make a flag of each name in a .toml table. The flags of a group share its other keys, such as `reason`."""
    table = tomllib.loads(files(__package__).joinpath(file_name).read_text("utf-8"))
    for group in table["group"]:
        shared: dict[str, typing.Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in group.items()
            if key not in TABLE_ARITIES
        }
        for key, arity in TABLE_ARITIES.items():
            for names in group.get(key, "").split():
                yield kind(tuple(names.split(",")), arity, **shared)


FLAGS: list[Flag] = [
    CONFIG,
    HELP,
    *map(_setting_flag, dict.fromkeys(name for command in COMMANDS for name in Settings.names(command))),
    *TRANSLATED,
    *_read_table("refused.toml", Refused),
    *_read_table("no_effect.toml", NoEffect),
]


def _opposites(name: str) -> Iterator[str]:
    """Give the names that turn a switch off. vLLM also pairs each --enable-x with --disable-x."""
    if name.startswith("--"):
        yield "--no-" + name.removeprefix("--")
    if name.startswith("--enable-"):
        yield name.replace("enable", "disable", 1)
    if name.startswith("--disable-"):
        yield name.replace("disable", "enable", 1)


def _spellings() -> dict[str, Spelling]:
    """A flag's own name beats another flag's opposite."""
    own = [Spelling(name, each, is_on=True) for each in FLAGS for name in each.names]
    opposites = [
        Spelling(name, spelling.flag, is_on=False)
        for spelling in own
        if spelling.flag.arity is Arity.SWITCH
        for name in _opposites(spelling.name)
    ]
    return {spelling.name: spelling for spelling in opposites + own}


SPELLINGS = _spellings()
MODEL = SPELLINGS["--model-id"].flag


@functools.lru_cache(maxsize=256)  # a long list of models may repeat a mistake, and this search is slow
def _nearest(name: str) -> list[str]:
    return difflib.get_close_matches("--" + name.lstrip("-").lower(), SPELLINGS, n=1, cutoff=0.8)


def find(typed: str, command: Command) -> Spelling:
    """Find what a typed name means. It may have underscores for dashes, and may stop as soon as no other flag fits."""
    name = typed.replace("_", "-")
    matches = [SPELLINGS[name]] if name in SPELLINGS else _starting_with(name)
    if len({(match.flag, match.is_on) for match in matches}) > 1:
        shown = ", ".join(match.name for match in matches[:MAX_NAMES_SHOWN])
        more = " and others" if len(matches) > MAX_NAMES_SHOWN else ""
        raise BadFlag(f"is the start of several flags: {shown}{more}")
    if matches and belongs_to(matches[0].flag, command):
        return matches[0]
    if matches and matches[0].flag.names[0] in OF_THE_OTHER_HALF:
        return replace(matches[0], flag=OF_THE_OTHER_HALF[matches[0].flag.names[0]])
    if matches and isinstance(matches[0].flag, Translated) and matches[0].flag.is_advisory:
        return without_effect(matches[0], f"it is for `tokenloom serve`, not `{command}`")
    near = _nearest(name)
    if near and not matches:
        raise BadFlag(f"is not a flag here; did you mean {near[0]}?")
    raise BadFlag(f"is not a flag here; `tokenloom {command} --help` lists them")


def without_effect(spelling: Spelling, reason: str) -> Spelling:
    """Give a spelling that is read in the same way, in a place where it does nothing."""
    return replace(spelling, flag=NoEffect(spelling.flag.names, spelling.flag.arity, reason))


def _starting_with(start: str) -> list[Spelling]:
    """List the spellings that begin so, with those of our own settings first."""
    if not start.startswith("--"):
        return []
    matches = [spelling for name, spelling in SPELLINGS.items() if name.startswith(start)]
    return sorted(matches, key=lambda match: (not isinstance(match.flag, SettingFlag), match.name))


def belongs_to(candidate: Flag, command: Command) -> bool:
    """`router` and `shard` each have only their half of the settings."""
    return not isinstance(candidate, SettingFlag | Translated) or candidate.setting in Settings.names(command)
