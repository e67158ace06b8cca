"""Puts the descriptions in `reply_format/` to work.

- `detection.py` finds a model's format, from what its template writes (`probes.py`) or its `response_template.py`.
- `tool_prompt.py` gives the template tools and earlier calls in the form that it takes.
  `generic_tools.py` writes them as text for a template that knows no tools.
- `grammar.py` holds a reply to its format, and `parser.py` splits it into reasoning, text and tool calls.
"""
