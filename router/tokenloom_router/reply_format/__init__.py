"""How models write their chat replies, as data. `prompts/formats/` makes the grammar and the parser from it.

- `patterns.py` is the small language in which the text around a tool call is written.
- `description.py` has the two halves of a format: a `Framing` for reasoning and text, and a `ToolFormat` for calls.
- `framings.py`, `tool_formats.py` and `unmarked_formats.py` list the known ones, by maker. `shapes.py` builds rows.
- `layout.py` says what one reply may hold, given its request.
"""

from tokenloom_router.reply_format.description import Framing, Messages, Span, ToolFormat
from tokenloom_router.reply_format.layout import Layout, Reasoning, TextPlace, state_after

__all__ = ["Framing", "Layout", "Messages", "Reasoning", "Span", "TextPlace", "ToolFormat", "state_after"]
