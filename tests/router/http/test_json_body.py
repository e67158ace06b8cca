"""Reading a body in slices gives what reading it whole does."""

import json
from unittest import mock

import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.openai.completions import CompletionBody
from tokenloom_router.http import json_body

TEXTS = st.text('ab"\\,:[]{} \né🦊', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
    max_leaves=20,
)
SLICES = st.integers(1, 40)


def outcome(read, text):
    try:
        return repr(read(text))
    except ValueError:
        return "not JSON"


def check_same(text, slice_bytes):
    with mock.patch.object(json_body, "SLICE_BYTES", slice_bytes):
        assert outcome(json_body.read_value, text) == outcome(pydantic_core.from_json, text)


@settings(max_examples=200)
@given(VALUES, SLICES, st.sampled_from([None, 2]), st.data())
def test_json_and_json_with_any_one_mistake(value, slice_bytes, indent, data):
    text = json.dumps(value, indent=indent, ensure_ascii=False).encode()
    check_same(text, slice_bytes)
    at = data.draw(st.integers(0, len(text)))
    for character in ["", *'[]{},:"\\ 1']:
        check_same(text[:at] + character.encode() + text[at:], slice_bytes)
        check_same(text[:at] + character.encode() + text[at + 1 :], slice_bytes)


@pytest.mark.parametrize(
    "text",
    [b'{"a": [1], "b": 2, "a": {"c": 3}}', b"[1, 2, ]", b"[ , 1]", b"[1,  , 2]", b"[    ]", b"[1}", b"[1] [2]", b"][1"],
)
def test_corners(text):
    for slice_bytes in range(1, len(text)):
        check_same(text, slice_bytes)


@pytest.mark.parametrize("depth", [200, 202, 256, 300, 100_000])
def test_nesting(depth):
    check_same(b"[" * depth + b"1" + b"]" * depth, 16)


@given(
    st.lists(st.sampled_from(["\\ud83e", "\\uDD8A", "\\uDBFF", "\\udc00", "\\ud7ff", "\\\\", "ud83e", '\\"', "a"])),
    SLICES,
)
def test_only_lone_surrogates_are_replaced(pieces, slice_bytes):
    text = '"' + "".join(pieces) + '"'
    expected = json.loads(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    with mock.patch.object(json_body, "SLICE_BYTES", slice_bytes):
        assert json_body.read_value(text.encode()) == expected


def test_a_mistake_far_into_a_list_is_named_by_its_index():
    assert CompletionBody.parse({"prompt": list(range(70_000))}).prompts == [list(range(70_000))]
    with pytest.raises(InvalidRequest, match=r"`prompt\.70000` is not valid: Input should be greater than"):
        CompletionBody.parse({"prompt": [*range(70_000), -1]})
