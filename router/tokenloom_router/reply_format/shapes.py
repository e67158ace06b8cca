"""The shapes that many makers' tool calls share. Each function gives a format, which a table's row may then vary."""

from dataclasses import replace

from tokenloom_router.reply_format.description import ToolFormat
from tokenloom_router.reply_format.patterns import GAP, NAME, NEWLINE, Pattern, spaced
from tokenloom_text.notations import Notation

BEGIN_LIST = replace(spaced("[ "), usual="[")
END_LIST = spaced(" ]")
END_OBJECT = spaced(" }")


def json_head(name_key: str = "name", arguments_key: str = "arguments") -> Pattern:
    """Returns a JSON object up to its arguments: `{"name": "f", "arguments": `."""
    return (spaced(f'{{"{name_key}": "'), NAME, spaced(f'", "{arguments_key}": '))


def json_blocks(*names: str, start: str, end: str) -> ToolFormat:
    """Each call is a JSON object between two markers."""
    return ToolFormat(
        names=names,
        marker=start,
        head=(NEWLINE, *json_head()),
        tail=(END_OBJECT, NEWLINE, end),
        separator=(NEWLINE, start),
    )


def json_list(*names: str, start: str, end: str = "") -> ToolFormat:
    """The calls are one JSON list of objects, after a marker."""
    return ToolFormat(
        names=names,
        marker=start,
        opening=(GAP, BEGIN_LIST),
        head=json_head(),
        tail=(END_OBJECT,),
        separator=(spaced(", "),),
        closing=(END_LIST, GAP, end) if end else (END_LIST,),
    )


def function_blocks(*names: str, start: str, end: str, notation: Notation) -> ToolFormat:
    """Each call is `<function=f>`, its arguments and `</function>`, between two markers."""
    return ToolFormat(
        names=names,
        marker=start,
        opening=(NEWLINE, "<function="),
        head=(NAME, ">"),
        notation=notation,
        tail=("</function>", NEWLINE, end),
        separator=(NEWLINE, start, NEWLINE, "<function="),
    )


def invoke_list(*names: str, outer: str, inner: str, notation: Notation) -> ToolFormat:
    """Within an `outer` element, each call is an `inner` one that has the tool's name as an attribute."""
    return ToolFormat(
        names=names,
        marker=f"<{outer}>",
        head=(NEWLINE, f'<{inner} name="', NAME, '">'),
        notation=notation,
        tail=(f"</{inner}>",),
        separator=(),
        closing=(NEWLINE, f"</{outer}>"),
        ends_reasoning=True,
    )
