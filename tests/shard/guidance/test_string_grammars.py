"""A custom tool's input fits its grammar, however the call is written."""

import itertools
import json
import random
import re

import pytest

from tests.support.arguments import END, NOTATIONS, call_grammar, read
from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.openai.tools import CustomTool
from tokenloom_router.prompts.tools.custom_input import InputReader

EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?  // no recursion
edit: "add " name LF line+ -> added
    | "drop " name LF
name: /(.+)/
line: "+" /(.*)/ LF
%import common.LF
"""
EDITS_REGEX = r"BEGIN\n(add .+\n(\+.*\n)+|drop .+\n)+END\n?"
EDIT = "BEGIN\nadd a b.py\n+print(\"é\\n\t🦜\", 'x')\n+\n+</p>\ndrop c\nEND"
NESTED_LINES = r"""
start: block
block: "{" LF (block LF | /#.*/ LF)* "}"
%import common.LF
"""
LISTS = r"""
?start: value
value.2: "[" [value ("," value)*] "]" | SIGNED_INT | TEXT | "null"i
%import common (SIGNED_INT, WS)
%import common.ESCAPED_STRING -> TEXT
%ignore WS
"""
SNIPPETS = ["BEGIN\n", "BEGIN\\n", "END", "drop ", "\n", "\\n", '\\"', '"', "'", "{", "}", "#", "[", "]", "1", ")", END]


def is_nested_lines(text):
    text = re.sub(r"(?m)^#.*\n", "", text) + "\n"
    while "{\n}\n" in text and text != "{\n}\n":
        text = text.replace("{\n}\n", "", 1)
    return text == "{\n}\n"


def is_list(text):
    text = re.sub(r'"(\\.|[^"\\\n])*"|[-+]?[0-9]+|(?i:null)', "v", text)
    text = re.sub(r"[ \t\n\r\f]", "", text)
    while (shorter := re.sub(r"\[(v(,v)*)?\]", "v", text)) != text:
        text = shorter
    return text == "v"


CASES = {
    "edits": (
        "lark",
        EDITS,
        re.compile(EDITS_REGEX).fullmatch,
        [EDIT, EDIT + "\n", "BEGIN\nEND", "BEGIN\nadd a\nb\nEND"],
    ),
    "regex": ("regex", f"^{EDITS_REGEX}$", re.compile(EDITS_REGEX).fullmatch, [EDIT, EDIT + "!"]),
    "lines": ("lark", NESTED_LINES, is_nested_lines, ['{\n# "a\\"\n{\n#\n}\n}', "{\n{\n}", "{\na\n}"]),
    "lists": ("lark", LISTS, is_list, [' [1,\n\t["a\\"", NULL], []]\n', "-1", "[1 1]", "[", ""]),
}


def schema_of(syntax, definition):
    tool = CustomTool(name="edit", format={"type": "grammar", "syntax": syntax, "definition": definition})
    return tool.as_function().enforced_schema()


def grammar_of(notation, syntax, definition):
    return call_grammar(notation, schema_of(syntax, definition), is_strict=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", NOTATIONS)
def test_the_input_that_is_read_back_fits_the_grammar(vocabulary, name, case):
    notation = NOTATIONS[name]
    syntax, definition, fits, texts = CASES[case]
    grammar = grammar_of(notation, syntax, definition)

    def input_of(call):
        arguments, _ = read(notation, schema_of(syntax, definition), [call])
        return json.loads(arguments)["input"]

    for text in texts:
        call = notation.write({"input": text}) + END
        assert vocabulary.allows(grammar, call) == bool(fits(text)), text
        assert input_of(call) == text
    rng = random.Random(name + case)
    snippets = SNIPPETS + [text for text in notation.texts() if text]
    for call in filter(None, (vocabulary.sample(grammar, rng, snippets, max_tokens=80) for _ in range(3))):
        assert fits(input_of(call)), call


def random_regex(rng, depth):
    if depth == 0:
        return rng.choice(["a", '"', r"\n", r"\\", r"[a\n]", r'["\\]', "()"])
    first, second = (random_regex(rng, depth - 1) for _ in range(2))
    repetition = rng.choice(["", "?", "*", "+", "{0}", "{2}", "{1,2}"])
    return f"({first}{rng.choice(['', '|'])}{second}){repetition}"


@pytest.mark.parametrize("name", ["JSON", "QWEN"])
def test_a_terminal_may_begin_with_what_the_one_before_could_go_on_with(vocabulary, name):
    """A tab's escape begins as a newline's does, and Qwen's closing tag with a newline."""
    notation, rng = NOTATIONS[name], random.Random(0)
    texts = ["b\t" + "".join(rest) for length in range(4) for rest in itertools.product('a"\n\\', repeat=length)]
    for _ in range(12):
        regex = random_regex(rng, 2)
        grammar = grammar_of(notation, "lark", f'start: /[b\\t]+/ /{regex}/ | "(" start ")"')
        for text in texts:
            is_allowed = vocabulary.allows(grammar, notation.write({"input": text}) + END)
            assert is_allowed == bool(re.fullmatch(regex, text[2:])), (regex, text)


@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("regex", r"(?P<n>\d{1,2})(?:st|th)?\s+(?i)may", ["1st\nMAY", "12 may"], ["123 may", "1ST may"]),
        ("regex", r'[^a-y/]\\"[]/\w-]*?\.', ['\n\\"]/_-.', '\x01\\".'], ['a\\".', 'z".']),
        ("regex", r"(?s)a.\p{Greek}|", ["a\nλ", ""], ["a\nl"]),
        ("lark", 'start: /[a-z]+/ "z" "0".."3"~2 "\\x21"{,1}', ["azz03!", "az00"], ["az0", "az04", "az00!!"]),
        ("lark", 'start: item~2..6\nitem: "a" | "(" item ")"', ["a" * n for n in range(2, 7)], ["a", "a" * 7]),
        ("lark", 'start: A\nA: "a" "b"\n%ignore " "', [" ab "], ["a b"]),
    ],
)
def test_the_syntax_of_grammars(vocabulary, syntax, definition, good, bad):
    notation = NOTATIONS["JSON"]
    grammar = grammar_of(notation, syntax, definition)
    assert [text for text in good + bad if vocabulary.allows(grammar, notation.write({"input": text}) + END)] == good


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("regex", "a(?=b)", "look-around"),
        ("regex", "(a", "expected `\\)`"),
        ("regex", "[z-a]", "class of characters"),
        ("regex", "a{3,2}", "counts"),
        ("regex", "(" * 5000, "nests too deeply"),
        ("regex", "a" * 100_001, "100000 characters"),
        ("lark", 'begin: "a"', "does not define `start`"),
        ("lark", 'start: "a"\n\nb "c"', "line 3"),
        ("lark", "start: A\nA: A", "to itself"),
        ("lark", 'start: start "a"', "allows no text"),
        ("lark", "%import .secrets.KEY", "only module"),
        ("lark", 'start: "(" start~99999 ")" | "a"', "parts"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_tools_name(vocabulary, syntax, definition, cause):
    with pytest.raises(InvalidRequest, match=f"the tool `edit`.*{cause}"):
        vocabulary.grammars.start(grammar_of(NOTATIONS["JSON"], syntax, definition), [])


def test_the_input_is_unescaped_wherever_it_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('a"\\\n/u:é🦜\x00', k=rng.randrange(8)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        cuts = sorted(rng.choices(range(len(arguments)), k=rng.randrange(30)))
        reader = InputReader()
        pieces = [reader.add(arguments[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(pieces) == text
    assert "".join(map(InputReader().add, r'{"input": "\ud83d\ud83d\n\udc00\ud83d"}')) == "\ufffd\ufffd\n\ufffd\ufffd"
