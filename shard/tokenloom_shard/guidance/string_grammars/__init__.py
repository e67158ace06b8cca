"""Holds one string in a tool call to a client's own grammar, whether the call quotes the string or not.

The grammar describes the string's value, and the model writes that value with escapes, or before a closing tag. So the
grammar is read into a tree (`lark_reader`, `regex_reader`), and written again for the text that the model produces.
"""

from collections.abc import Mapping, Sequence

from tokenloom_shard.guidance.string_grammars.lark_reader import read_lark
from tokenloom_shard.guidance.string_grammars.lexemes import Lexemes
from tokenloom_shard.guidance.string_grammars.recursive import recursive_rules
from tokenloom_shard.guidance.string_grammars.regex_reader import read_regex
from tokenloom_shard.guidance.string_grammars.tree import Grammar
from tokenloom_shard.guidance.time_limit import check_time

KEYWORD = "x-grammar"  # in the schema of such a string
MAX_CHARACTERS = 100_000


def string_grammar(given: Mapping[str, str], quote: str, closing: str, banned: Sequence[str] = ()) -> str:
    """Give a Lark grammar for the string's content and then `closing`, or raise `ValueError`.

    With a `quote`, the content has the escapes that JSON and Python share. Without one it is raw, and has none of
    `banned` within it.
    """
    check_time()
    grammar = _read(given)
    lexemes = Lexemes(grammar, quote, closing, banned)
    if grammar.is_recursive():
        rules = recursive_rules(grammar, lexemes)
    else:  # a single lexeme is quicker, and none of its parts can swallow the next
        rules = [f"start: {lexemes.closed(lexemes.write(grammar.start))}"]
    return "\n".join([*rules, *lexemes.definitions])


def _read(given: Mapping[str, str]) -> Grammar:
    definition = given.get("definition") if isinstance(given, Mapping) else None
    if not isinstance(definition, str):
        raise ValueError(f"`{KEYWORD}` needs a `definition`")
    if len(definition) > MAX_CHARACTERS:
        raise ValueError(f"its grammar may have {MAX_CHARACTERS} characters, got {len(definition)}")
    if given.get("syntax") == "regex":
        return Grammar(read_regex(definition), {})
    return read_lark(definition)
