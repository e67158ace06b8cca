"""Writes a grammar that has recursion, and so cannot be one lexeme.

llguidance's lexer reads as far as it can, and never steps back. Within quotes, `/.*/` would take the backslash of the
`\\n` that should follow it, and then be stuck. In raw text it would take the start of the closing tag. So each terminal
is also written together with what may follow it: the ambiguous character, or the whole closing text. Each rule then
has a variant for what has been read ahead where it begins, and for what has been where it ends.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from tokenloom_shard.guidance.rules import NOTHING
from tokenloom_shard.guidance.string_grammars.lexemes import Lexemes
from tokenloom_shard.guidance.string_grammars.tree import (
    Choice,
    Grammar,
    Name,
    Node,
    Repeat,
    Series,
    Terminal,
    is_terminal_name,
)

MAX_SYMBOLS = 10_000  # llguidance recurses along their variants

ReadAhead = Literal["nothing", "character", "closing"]
Span = tuple[ReadAhead, ReadAhead]  # before a symbol, and after it
Production = tuple[int, ...]  # two symbols at most
_READ_AHEAD: tuple[ReadAhead, ...] = ("nothing", "character", "closing")


def recursive_rules(grammar: Grammar, lexemes: Lexemes) -> list[str]:
    """Give the rules, `start` among them, or raise `ValueError`."""
    symbols = _Symbols(grammar)
    variants = {symbol: _terminal_variants(node, lexemes) for symbol, node in symbols.terminals.items()}
    _add_rule_variants(variants, symbols.productions)
    whole: Span = ("nothing", "closing")
    if whole not in variants[symbols.start]:
        raise ValueError("its grammar allows no text")
    rules = [f"start: {_name(symbols.start, whole)}"]
    for symbol, options_by_span in variants.items():
        rules += [f"{_name(symbol, span)}: {' | '.join(options)}" for span, options in options_by_span.items()]
    return rules


class _Symbols:
    """Numbers a grammar's nodes, and breaks them down into terminals and short productions."""

    def __init__(self, grammar: Grammar) -> None:
        self.terminals: dict[int, Terminal] = {}
        self.productions: dict[int, list[Production]] = {}
        self._numbers = itertools.count()
        self._empty = self._add([()])
        rules = {name: node for name, node in grammar.definitions.items() if not is_terminal_name(name)}
        self._by_name = {name: self._add([]) for name in rules}
        for name, node in rules.items():
            self.productions[self._by_name[name]].append((self._symbol(node),))
        self.start = self._symbol(grammar.start)

    def _symbol(self, node: Node) -> int:
        match node:
            case Name():
                return self._by_name[node.name]
            case Choice():
                return self._add([(self._symbol(part),) for part in node.parts])
            case Series():
                return self._series([self._symbol(part) for part in node.parts])
            case Repeat():
                return self._repeat(self._symbol(node.part), node.least, node.most)
        assert isinstance(node, Terminal)
        symbol = next(self._numbers)
        self.terminals[symbol] = node
        return symbol

    def _series(self, parts: list[int]) -> int:
        if len(parts) <= 1:
            return parts[0] if parts else self._empty
        middle = len(parts) // 2
        return self._add([(self._series(parts[:middle]), self._series(parts[middle:]))])

    def _repeat(self, part: int, least: int, most: int | None) -> int:
        required = self._series([part] * least)
        if most is None:
            symbol = self._add([(required,)])
            self.productions[symbol].append((symbol, part))
            return symbol
        return self._series([required, self._up_to(part, most - least)])

    def _up_to(self, part: int, most: int) -> int:
        """Halving the count keeps the rules shallow: an odd one is pairs, and then perhaps one more."""
        if most == 0:
            return self._empty
        if most % 2 == 0:
            return self._add([(), (self._up_to(part, most - 1), part)])
        pairs = self._up_to(self._series([part, part]), most // 2)
        return self._add([(pairs,), (pairs, part)])

    def _add(self, productions: list[Production]) -> int:
        symbol = next(self._numbers)
        if symbol > MAX_SYMBOLS:
            raise ValueError(f"its grammar has recursion, and more than {MAX_SYMBOLS} parts")
        self.productions[symbol] = productions
        return symbol


Variants = dict[Span, list[str]]  # the alternatives of each variant of one symbol


def _terminal_variants(node: Terminal, lexemes: Lexemes) -> Variants:
    contents: dict[ReadAhead, str | None] = {"nothing": lexemes.write(node)}
    if lexemes.ambiguous:
        contents["character"] = lexemes.write_tail(node)
    variants: Variants = defaultdict(list)
    for before, content in contents.items():
        if content is None:
            continue
        variants[before, "nothing"].append(lexemes.followed_by(content, ""))
        variants[before, "closing"].append(lexemes.closed(content))
        if lexemes.ambiguous:
            variants[before, "character"].append(lexemes.followed_by(content, lexemes.ambiguous))
    if lexemes.may_be_empty(node):
        for read_ahead in _READ_AHEAD:
            variants[read_ahead, read_ahead].append(NOTHING)
    return variants


def _add_rule_variants(variants: dict[int, Variants], productions: dict[int, list[Production]]) -> None:
    """Add only the variants that match some text. Any other would let the model walk into a dead end."""
    users = defaultdict(list)
    for symbol, options in productions.items():
        variants[symbol] = {}
        for production in options:
            for part in production:
                users[part].append((symbol, production))
    pending = [(symbol, production) for symbol, options in productions.items() for production in options]
    seen = set()
    while pending:
        symbol, production = pending.pop()
        for span, written in list(_production_variants(production, variants)):
            if span not in variants[symbol]:
                variants[symbol][span] = []
                pending += users[symbol]
            if (symbol, span, written) not in seen:
                seen.add((symbol, span, written))
                variants[symbol][span].append(written)


def _production_variants(production: Production, variants: dict[int, Variants]) -> Iterator[tuple[Span, str]]:
    if not production:
        yield from (((read_ahead, read_ahead), NOTHING) for read_ahead in _READ_AHEAD)
        return
    for spans in itertools.product(*(variants[part] for part in production)):
        if all(left[1] == right[0] for left, right in itertools.pairwise(spans)):
            yield (spans[0][0], spans[-1][1]), " ".join(map(_name, production, spans))


def _name(symbol: int, span: Span) -> str:
    return f"r{symbol}_{span[0]}_{span[1]}"
