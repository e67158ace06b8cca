"""The types of fields that many request bodies have."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.settings import MAX_ITEMS
from tokenloom_router.workers import give_way

MAX_OBJECTS = 4 * MAX_ITEMS  # in all of a body's lists: messages, parts, tool calls. Each takes about 600 bytes.

T = TypeVar("T")
JsonObject = dict[str, Any]

# The bounds on integers are those of the protobuf fields that they go into.
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(gt=0, lt=2**31)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Priority = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Name = Annotated[str, Field(max_length=256)]
Folder = Annotated[str, Field(max_length=1000, pattern="^[^\x00]+$")]
Labels = Annotated[dict[Name, Name], Field(max_length=100)]


@dataclass
class ObjectTally:
    """Counts the objects in all the lists of one body, as the context of its validation."""

    num_objects: int = 0

    def add(self, items: list[Any]) -> None:
        self.num_objects += sum(isinstance(item, BaseModel) for item in items)
        if self.num_objects > MAX_OBJECTS:
            raise InvalidRequest(f"The body's lists may have {MAX_OBJECTS} messages, parts and other objects in all")


def is_too_long(items: list[Any]) -> bool:
    """Lists of numbers, such as token ids, are cheap, and may be of any length."""
    return len(items) > MAX_ITEMS and not _has_numbers(items)


def _has_numbers(items: list[Any]) -> bool:
    return isinstance(items[0], int | float)


def _check_list(items: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    """Bounds a list at any depth, and checks a long one in slices: pydantic holds the GIL until it calls Python."""
    if not isinstance(items, list):
        return validate(items)
    if is_too_long(items):
        raise InvalidRequest(f"may have {MAX_ITEMS} items, got {len(items)}", info.field_name)
    checked = []
    for start in range(0, len(items), MAX_ITEMS):
        give_way()
        try:
            checked += validate(items[start : start + MAX_ITEMS])
        except ValidationError as error:
            if start == 0:
                raise
            raise _shifted(error, start) from None
    if isinstance(info.context, ObjectTally) and checked and not _has_numbers(checked):
        info.context.add(checked)
    return checked


def _shifted(error: ValidationError, start: int) -> ValidationError:
    """Turns the index in a slice into that in its list."""
    problems: list[Any] = error.errors(include_url=False)
    for problem in problems:
        index, *within = problem["loc"]
        problem["loc"] = (start + index, *within)
    return ValidationError.from_exception_data(error.title, problems)


def _string_as_list(value: object) -> object:
    if isinstance(value, str):
        return [value] if value else []
    return value


# Use this in place of `list` in a body. Without `fail_fast`, a long list of mistakes would take minutes to describe.
Many = Annotated[list[T], Field(fail_fast=True), WrapValidator(_check_list)]
Strings = Annotated[Many[str], BeforeValidator(_string_as_list, json_schema_input_type=str | list[str])]


def is_one_prompt(given: object) -> bool:
    """Whether it is a text or a list of token ids, and not a batch of those. An empty list is an empty batch."""
    if isinstance(given, list):
        return bool(given) and isinstance(given[0], int)
    return isinstance(given, str)


def share_of(name: str, value: T | list[T], index: int, count: int | None) -> T:
    """Returns one prompt's value of a field that a batch of `count` prompts may give as a list."""
    if not isinstance(value, list):
        return value
    if len(value) != count:
        raise InvalidRequest("may be a list only with one item for each prompt of a batch", name)
    return value[index]
