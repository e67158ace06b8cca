"""The base classes of every dialect's request bodies.

The docstring of a body's or a reply's class appears in the OpenAPI document, so notes for developers are comments.
"""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import ObjectTally, is_too_long
from tokenloom_router.dialects.common.unsupported import NEUTRAL
from tokenloom_router.settings import MAX_ITEMS


class Fields(BaseModel):
    """An object in which null means unset."""

    meaningful_nulls: ClassVar[set[str]] = set()  # the fields in which it means something else

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        return cls.screened(data) if isinstance(data, dict) else data

    @classmethod
    def screened(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Returns the entries that pydantic is to validate."""
        nulls = cls.meaningful_nulls
        return {name: value for name, value in data.items() if value is not None or name in nulls}


class Body(Fields):
    """A request's body, or an object within one. It checks types, and refuses the fields in `unsupported.py`."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    aliases: ClassVar[set[str]] = set()  # other names for its fields

    @classmethod
    def screened(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = super().screened(data)
        if len(data) > MAX_ITEMS and cls.model_config.get("extra") == "forbid":  # each would be an error to describe
            raise InvalidRequest(f"The body has {len(data)} fields, and unknown ones are not ignored here")
        for name, value in data.items():  # before a field's own validators look at each item
            if isinstance(value, list) and is_too_long(value):
                raise InvalidRequest(f"may have {MAX_ITEMS} items, got {len(value)}", name[:100])
        for name in sorted(data.keys() & NEUTRAL.keys()):
            if name in cls.model_fields or name in cls.aliases:
                continue
            value = data.pop(name)
            if value not in NEUTRAL[name]:
                raise InvalidRequest("is not supported here", name)
        return data

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        """Validates the data, or raises an `InvalidRequest` that names one field."""
        try:
            return cls.model_validate(data, context=ObjectTally())
        except ValidationError as error:
            raise _as_invalid_request(error, data) from None


def _as_invalid_request(error: ValidationError, data: dict[str, Any]) -> InvalidRequest:
    # Of a union's failures, the one that got furthest says most.
    problem = max(error.errors(include_url=False), key=lambda one: len(one["loc"]))
    location = problem["loc"]
    if problem["type"] == "missing":
        path = [*_path_within(data, location[:-1]), str(location[-1])]
        return InvalidRequest("is required", ".".join(path))
    return InvalidRequest(f"is not valid: {problem['msg'][:500]}", ".".join(_path_within(data, location)))


def _path_within(data: Any, location: tuple[int | str, ...]) -> list[str]:
    """Returns the steps of pydantic's location that are keys or indices. The others name a union's branches."""
    path = []
    for step in location:
        is_key = isinstance(data, dict) and step in data
        is_index = isinstance(data, list) and isinstance(step, int) and step in range(len(data))
        if is_key or is_index:
            path.append(str(step)[:100])
            data = data[step]
    return path
