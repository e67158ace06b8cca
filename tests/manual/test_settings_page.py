"""Run as a module, this writes docs/settings.md."""

import typing
from collections import defaultdict

from tests.support.manual import ROOT
from tokenloom_launcher.foreign import ALIASES, FOREIGN, VALUE_ALIASES, VARIABLE_ALIASES
from tokenloom_launcher.settings import CommonSettings, GroupSettings, Settings, flag
from tokenloom_router.settings import RouterSettings
from tokenloom_shard.settings import GrpcSettings, ShardSettings

PAGE = ROOT / "docs/settings.md"
COMMANDS = ("serve", "router", "shard")
SECTIONS = {
    "The model and the addresses": [*CommonSettings.model_fields, "port", "shards"],
    "Running the model": list(ShardSettings.model_fields),
    "Shards and replicas": list(GroupSettings.model_fields),
    "Requests": list(RouterSettings.model_fields),
    "gRPC ports": list(GrpcSettings.model_fields),
    "Other settings": list(Settings.model_fields),
}
HEAD = """\
<!-- Written by `python -m tests.manual.test_settings_page`, from the fields that define the settings. -->
# Settings

The flags of `tokenloom serve`, [`router` and `shard`](deployment.md). [`doctor`](cli.md#doctor) takes those of `serve`.

Each flag is also a variable: `--max-batch-size` is `MAX_BATCH_SIZE`. Flags beat variables; an empty one is unset.
A switch has a `--no-` form. A list is several words after its flag, or has commas in its variable.
"""


def quoted(words):
    return ", ".join(f"`{word}`" for word in words)


def choices(annotation):
    parts = typing.get_args(annotation)
    return parts if typing.get_origin(annotation) is typing.Literal else [c for part in parts for c in choices(part)]


def row(*cells):
    return "| " + " | ".join(cell.replace("|", r"\|").replace("<", "&lt;").replace("*", r"\*") for cell in cells) + " |"


def describe(name):
    field, commands = Settings.model_fields[name], [each for each in COMMANDS if name in Settings.names(each)]
    text = field.description
    if values := choices(field.annotation):
        others = f"; also {quoted(VALUE_ALIASES[name])}" if name in VALUE_ALIASES else ""
        text += f" One of {quoted(values)}{others}."
    default = "" if field.default in (None, []) else f"`{field.default}`"
    default = ("on" if field.default else "off") if field.annotation is bool else default
    aliases = quoted(ALIASES.get(name, []) + VARIABLE_ALIASES.get(name, []))
    return row(f"`{flag(name)}`", default, text, "all" if len(commands) == 3 else ", ".join(commands), aliases)


def page():
    lines, left = [HEAD], {name for command in COMMANDS for name in Settings.names(command)} - FOREIGN.keys()
    for title, names in SECTIONS.items():
        if names := [name for name in names if name in left]:
            lines += [f"## {title}\n", "| Flag | Default | Meaning | Commands | Other names |", "|---|---|---|---|---|"]
            lines += [*map(describe, names), ""]
            left -= set(names)
    fates = defaultdict(list)
    for name, foreign in FOREIGN.items():
        same = ", ".join(
            f"`{flag(ours)}` to {'off' if to is False else f'`{to}`'}" for ours, to in foreign.sets.items()
        )
        fate = f"{'Refused' if foreign.is_refused else 'No effect'}: {foreign.reason}"
        fates[f"Sets {same}" if same else fate].append(flag(name))
    lines += [
        "## Other servers' flags\n",
        "One that has no effect is named in the log. One that is refused stops the start,",
    ]
    lines += ["unless its value changes nothing, such as `auto`.\n", "| Flags | Here |", "|---|---|"]
    return (
        "\n".join(
            lines + [row(quoted(fates[fate]), fate) for fate in sorted(fates, key=lambda fate: fate.startswith("No"))]
        )
        + "\n"
    )


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == page(), "run `python -m tests.manual.test_settings_page`"


if __name__ == "__main__":
    PAGE.write_text(page())
