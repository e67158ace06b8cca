"""Makes a client's tools usable by a chat template and a grammar.

- `schema_repair.py` mends a sloppy schema. `plain_schemas.py` simplifies one that a template fails on.
- `custom_input.py` lets a custom tool pass for a function of one string.
"""
