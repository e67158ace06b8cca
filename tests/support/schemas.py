"""Varied JSON schemas, from a seed. None refers to itself: given the choice, a small model recurses without end."""

import random

KEYS = ["name", "age", "city", "größe", "名前", "tags", "is open", "ключ", 'say "hi"', "price", "id", "emoji 🦜", "a/b"]
WORDS = ["red", "green", "naïve", "青", "two words", "", "a\\b"]


def random_schema(seed):
    rng, definitions = random.Random(seed), {}

    def leaf():
        low = rng.randint(-50, 50)
        return rng.choice(
            [
                {"type": "boolean"},
                {"type": ["integer", "null"]},
                {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 999)},
                {"type": "integer", "multipleOf": 5, "exclusiveMinimum": low, "maximum": 500},
                {"type": "number", "minimum": low / 4, "exclusiveMaximum": low / 4 + 2.5},
                {"enum": [*rng.sample(WORDS, 3), low, None]},
                {"const": rng.choice(WORDS)},
                {"type": "string"},
                {"type": "string", "minLength": 2, "maxLength": rng.randint(2, 30)},
                {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
                {"type": "string", "format": rng.choice(["date", "ipv4", "uuid"])},
            ]
        )

    def record(depth):
        keys = rng.sample(KEYS, rng.randint(1, 4))
        required = keys[: rng.randint(max(1, len(keys) - 1), len(keys))]
        properties = {key: value(depth - 1) for key in keys}
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    def value(depth):
        match rng.randrange(8) if depth else None:
            case 0:
                return record(depth)
            case 1:
                return {"type": "array", "items": value(depth - 1), "minItems": rng.randint(0, 2), "maxItems": 3}
            case 2:
                return {"anyOf": [record(depth), leaf()]}
            case 3:
                name = f"part{rng.randrange(10**6)}"
                definitions[name] = record(depth)
                return {"$ref": f"#/$defs/{name}"}
        return leaf()

    return record(3) | {"$defs": definitions}
