"""Run as a module, this writes docs/settings.md."""

from collections import defaultdict

from tests.support.manual import ROOT
from tokenloom_launcher.flags.aliases import ALIASES, TGI_VARIABLES, VALUE_ALIASES, VARIABLE_ALIASES
from tokenloom_launcher.flags.catalog import FLAGS, TRANSLATED
from tokenloom_launcher.flags.help import grouped
from tokenloom_launcher.flags.kinds import NoEffect, Refused
from tokenloom_launcher.flags.variables import PREFIXED, variable_of
from tokenloom_launcher.settings import COMMANDS, ServerSettings, Settings, choices, flag

PAGE = ROOT / "docs/settings.md"
OTHER_FLAGS_PAGE = ROOT / "docs/other-flags.md"
HEAD = """\
<!-- Written by `python -m tests.manual.test_settings_page`, from the fields that define the settings. -->
# Settings

The flags of `tokenloom serve`, [`router` and `shard`](deployment.md). [`doctor`](cli.md#doctor) takes those of `serve`.

Each is of the server or of a model. Each of [several models](several-models.md) may have its own value of the latter.

Each but `--pinned` and `--load-timeout` is also a variable: `--max-batch-size` is `MAX_BATCH_SIZE`.
A variable that other programs might use has a prefix, as its row shows.
Flags beat variables; an empty one is unset.
A switch has a `--no-` form. A list is several words after its flag, or has commas in its variable.
Flags may be [written in several ways](migrating.md#how-flags-may-be-written),
or kept in a [YAML file](migrating.md#a-file-of-flags).
[Other servers' flags](other-flags.md) lists the rest of TGI's, vLLM's and SGLang's.
"""
OTHER_FLAGS_HEAD = """\
<!-- Written by `python -m tests.manual.test_settings_page`, from the tables in launcher/tokenloom_launcher/flags. -->
# Other servers' flags

What becomes of each flag of [TGI, vLLM and SGLang](migrating.md) that is not one of our [settings](settings.md).
"""


def quoted(words):
    return ", ".join(f"`{word}`" for word in words)


def row(*cells):
    return "| " + " | ".join(cell.replace("|", r"\|").replace("<", "&lt;").replace("*", r"\*") for cell in cells) + " |"


def describe(name):
    field, commands = Settings.model_fields[name], [each for each in COMMANDS if name in Settings.names(each)]
    text = field.description
    if values := choices(field.annotation):
        others = f"; also {quoted(VALUE_ALIASES[name])}" if name in VALUE_ALIASES else ""
        text += f" One of {quoted(values)}{others}."
    default = "" if field.default in (None, [], {}) else f"`{field.default}`"
    default = ("on" if field.default else "off") if field.annotation is bool else default
    prefixed = [variable_of(name)] if name in PREFIXED else []
    aliases = quoted(ALIASES.get(name, []) + prefixed + VARIABLE_ALIASES.get(name, []))
    owner = "server" if name in ServerSettings.model_fields else "model"
    return row(f"`{flag(name)}`", default, text, "all" if len(commands) == 3 else ", ".join(commands), owner, aliases)


def settings_page():
    lines = [HEAD]
    for title, names in grouped([name for command in COMMANDS for name in Settings.names(command)]).items():
        lines += [
            f"## {title}\n",
            "| Flag | Default | Meaning | Commands | Of | Other names |",
            "|---|---|---|---|---|---|",
        ]
        lines += [*map(describe, names), ""]
    return "\n".join(lines)


def rows_by_fate(kind, fate_of):
    names = defaultdict(list)
    for each in FLAGS:
        if isinstance(each, kind):
            names[fate_of(each)] += each.names
    return [row(*fate, quoted(names[fate])) for fate in names]


def refusal(refused):
    allowed = [f"`{value}`" for value in refused.harmless]
    if refused.harmless_keys:
        allowed.append(f"JSON with only {quoted(refused.harmless_keys)}")
    if refused.same_as:
        allowed.append(f"the value of `{flag(refused.same_as)}`")
    return refused.reason, refused.remedy, ", ".join(allowed)


def other_flags_page():
    lines = [OTHER_FLAGS_HEAD, "## Translated\n", "| Flags | Set |", "|---|---|"]
    lines += [row(quoted(each.names), f"`{flag(each.setting)}`, {each.summary}") for each in TRANSLATED]
    lines += [
        "\n## Refused\n",
        "These stop the start, unless they are turned off or have a value such as `auto`, `none` or `{}`.\n",
        "| Why | Instead | Also let through | Flags |",
        "|---|---|---|---|",
        *rows_by_fate(Refused, refusal),
        "\n## Without effect\n",
        "These are accepted, and each is named once in the log. Their values are not checked.\n",
        "| Why | Flags |",
        "|---|---|",
        *rows_by_fate(NoEffect, lambda each: (each.reason,)),
        "\n## Variables\n",
        f"Of the flags on this page, only TGI's are also variables: {quoted(TGI_VARIABLES.split())}.\n",
    ]
    return "\n".join(lines)


def test_the_pages_are_up_to_date():
    assert PAGE.read_text() == settings_page(), "run `python -m tests.manual.test_settings_page`"
    assert OTHER_FLAGS_PAGE.read_text() == other_flags_page(), "run `python -m tests.manual.test_settings_page`"


if __name__ == "__main__":
    PAGE.write_text(settings_page())
    OTHER_FLAGS_PAGE.write_text(other_flags_page())
