"""What steers a sequence's logits from outside the model: grammars, thinking budgets and logit processors.

A request is served by:

- `preparation.py`, which makes a sequence's `guide.py` from `grammars.py`, `thinking.py` and `processors.py`.
- `masks.py`, which computes a step's masks, and `lookahead.py`, which follows a grammar ahead for speculation.

A grammar is compiled in these stages, within `time_limit.py`:

- `formats.py` reads every kind into one tree.
- `lark.py` translates the tree into llguidance's language, with `rules.py` and `markers.py`.
- A JSON schema in the tree is adjusted by `schemas/`, and written by `arguments/`. A custom tool's own grammar is
  written by `string_grammars/`.
- If that fails, `tool_failures.py` finds the tool at fault.
"""
