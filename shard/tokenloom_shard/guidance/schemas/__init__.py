"""Adjusts a JSON schema where llguidance would refuse it, be slow on it, or allow what a reader rejects.

No adjustment lets a strict schema allow a value that it did not. A keyword that cannot be put into others is left in
place, for llguidance to refuse by name.
"""

import json

from tokenloom_shard.guidance.schemas import numbers, strings
from tokenloom_shard.guidance.schemas.idle_keywords import drop_idle_keywords
from tokenloom_shard.guidance.schemas.parts import compiles, subschemas
from tokenloom_shard.guidance.schemas.rewrites import Rewriter
from tokenloom_text.schema_keywords import NUMBER_BOUNDS, STRING_BOUNDS, Schema

MAX_LISTED = 2000  # of `properties` and `oneOf`, which compile in quadratic time


def adjusted(schema: Schema, is_lenient: bool) -> Schema:
    """Give an adjusted copy, or raise `ValueError`. If lenient, what cannot be enforced is left out."""
    text = json.dumps(schema)
    root: Schema = json.loads(text)
    for part in subschemas(root):
        _check_size(part)
        drop_idle_keywords(part)
    Rewriter(root, len(text), is_lenient).rewrite()
    for part in subschemas(root):
        _check_size(part)  # again, since `propertyNames` may have become `properties`
        numbers.adjust(part, is_lenient)
        strings.adjust(part, is_lenient)
        if is_lenient:
            _drop_impossible_bounds(part)
    return root


def _drop_impossible_bounds(schema: Schema) -> None:
    """Bounds that nothing meets, or that are beyond llguidance together, would keep the model from an argument."""
    for name, keywords in (("string", STRING_BOUNDS), ("number", NUMBER_BOUNDS)):
        bounds = {keyword: schema[keyword] for keyword in keywords if keyword in schema}
        is_integer = name == "number" and schema.get("type") == "integer"
        if bounds and not compiles({"type": "integer" if is_integer else name, **bounds}):
            for keyword in bounds:
                del schema[keyword]


def _check_size(schema: Schema) -> None:
    for keyword in ("properties", "oneOf"):
        listed = schema.get(keyword)
        if isinstance(listed, dict | list) and len(listed) > MAX_LISTED:
            raise ValueError(f"`{keyword}` may have {MAX_LISTED} entries, got {len(listed)}")
