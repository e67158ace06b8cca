"""What each field of a request or a reply means. The words are in `fields/`, with a table for each type.

A field takes its entry from its type's table, or else from that of the nearest base type, or else from `any_request` or
`any_reply`. An entry that begins with "+ " adds to the one that it would replace. `_about` describes the type itself.
"""

import functools
import tomllib
from importlib.resources import files

from pydantic import BaseModel

ABOUT = "_about"
ADDITION = "+ "


@functools.cache
def read_tables() -> dict[str, dict[str, str]]:
    """Reads all the files as one document, so that a table which appears twice is an error."""
    paths = files(__package__).joinpath("fields").iterdir()
    return tomllib.loads("\n".join(path.read_text("utf-8") for path in paths if path.name.endswith(".toml")))


def table_name(kind: type) -> str:
    """Returns the type's name. Where two types have one name, their tables have their modules' names too."""
    _, _, module = kind.__module__.rpartition(".")
    qualified = f"{module}.{kind.__name__}"
    return qualified if qualified in read_tables() else kind.__name__


def tables_for(kind: type) -> list[str]:
    """Returns the names of the tables that may describe a type's fields, the nearest first."""
    if issubclass(kind, BaseModel):
        return [*map(table_name, kind.__mro__), "any_request"]
    return [*map(table_name, _typed_dict_lineage(kind)), "any_reply"]


def entries_for(kind: type, field: str) -> dict[str, str]:
    """Returns the entries that make up a field's description, in reading order, by the name of their table."""
    entries: dict[str, str] = {}
    for name in tables_for(kind):
        text = read_tables().get(name, {}).get(field)
        if text is None:
            continue
        entries = {name: text.removeprefix(ADDITION)} | entries
        if not text.startswith(ADDITION):
            break
    return entries


def _typed_dict_lineage(kind: type) -> list[type]:
    """A TypedDict leaves its bases out of `__mro__`."""
    bases = [base for base in getattr(kind, "__orig_bases__", ()) if isinstance(base, type)]
    return [kind, *(ancestor for base in bases for ancestor in _typed_dict_lineage(base))]
