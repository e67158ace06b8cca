"""Takes a tool call's arguments through their grammar and their reader, on a real vocabulary and without a model."""

import json
import shutil

import numpy as np

from tests.support.models import add_markers
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.arguments.readers import Reader
from tokenloom_shard.guidance.grammars import Grammars
from tokenloom_text import notations
from tokenloom_text.tokenizer import Tokenizer

EOS = 2
END = "</call>"  # follows the arguments
ADDED = ["<div>", "</div>", "<table>", END, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "｜DSML｜"]
SPECIAL = ['<|"|>', "<|open|>", "<|close|>", "<|sep|>"]
NOTATIONS = {name: notation for name, notation in vars(notations).items() if isinstance(notation, notations.Notation)}


class Vocabulary:
    """A real tokenizer with the markers of every notation."""

    def __init__(self, folder, source):
        for path in source.glob("tokenizer*.json"):
            shutil.copyfile(path, folder / path.name)
        add_markers(folder, *ADDED)
        add_markers(folder, *SPECIAL, special=True)
        self.tokenizer = Tokenizer(folder)
        self.grammars = Grammars(folder, 0, [EOS])

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def allows(self, grammar, text):
        try:
            constraint = self.grammars.start(grammar, self.encode(text))
        except InvalidRequest as error:
            if error.field != "generated_ids":
                raise
            return False
        return constraint.next_mask.allows(EOS)

    def sample(self, grammar, rng, snippets, max_tokens=400, end_chance=1.0):
        """Give a random text of the grammar, or None if it did not end. It is drawn to the snippets."""
        constraint = self.grammars.start(grammar, [])
        snippet_ids = [self.encode(snippet) for snippet in snippets]
        ids, planned = [], []
        while not (constraint.next_mask.allows(EOS) and (constraint.is_complete or rng.random() < end_chance)):
            if len(ids) == max_tokens:
                return None
            mask = constraint.next_mask
            if not planned or not mask.allows(planned[0]):
                possible = [one for one in snippet_ids if mask.allows(one[0])]
                if possible and rng.random() < 0.8:
                    planned = list(rng.choice(possible))
                else:
                    planned = [int(rng.choice(np.flatnonzero(np.unpackbits(mask.bits, bitorder="little"))))]
            if planned[0] == EOS:
                break
            ids.append(planned.pop(0))
            constraint.advance(ids[-1:])
            assert not constraint.problem, self.tokenizer.decode(ids)
        return self.tokenizer.decode(ids)


def structural_tag(node):
    return pb.Grammar(structural_tag=json.dumps({"type": "structural_tag", "format": node}))


def call_grammar(notation, schema, is_strict=False):
    options = {} if is_strict else {"x-guidance": {"lenient": True}}
    node = notations.arguments_node(notation, schema | options, is_strict)
    return structural_tag({"type": "tag", "begin": "", "content": node, "end": END})


def read(notation, schema, pieces):
    """Give the JSON text of the arguments, and all that followed them."""
    reader = Reader(notation, schema)
    written = []
    for index, piece in enumerate(pieces):
        written.append(reader.add(piece))
        if reader.rest is not None:
            return "".join(written), reader.rest + "".join(pieces[index + 1 :])
    raise AssertionError(f"the arguments did not end: {''.join(pieces)!r}")


def read_at_any_cut(notation, schema, text, rng):
    """Give the arguments, having checked that they are the same whole, by the character, and in random pieces."""
    cuts = sorted(rng.choices(range(len(text)), k=5))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    written, rest = read(notation, schema, [text])
    assert rest == END
    assert read(notation, schema, list(text)) == (written, rest)
    assert read(notation, schema, pieces) == (written, rest)
    return json.loads(written)
