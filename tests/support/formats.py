"""Takes whole replies through their grammar and their parser, without a model."""

import itertools
import json
import re

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.arguments import EOS, Vocabulary
from tokenloom_router.prompts.formats.parser import Parser
from tokenloom_router.reply_format import Layout, framings
from tokenloom_router.reply_format import tool_formats as formats
from tokenloom_shard.guidance.grammars import Grammars
from tokenloom_text.tokenizer import Tokenizer

EVERY_FORMAT = [*formats.TOOL_FORMATS, formats.GENERIC]
TOKEN_KINDS = ["special", "added", "text"]  # what a marker can be
_OWN_FRAMINGS = {
    formats.COMMAND: framings.COMMAND_3,
    formats.GEMMA_4: framings.GEMMA_4,
    formats.GRANITE: framings.RESPONSE_TAGS,
    formats.JAMBA: framings.APRIEL,
    formats.KIMI_K3: framings.KIMI_K3,
    formats.MINIMAX_M3: framings.MINIMAX_M3,
    formats.NEW_MISTRAL: framings.MISTRAL,
    formats.SOLAR: framings.SOLAR,
}
_TOKEN = re.compile(r"<\|[^<>\s]+>|<\w+\|>|<｜[^｜]+｜>|｜DSML｜|\[/?[A-Z_]+\]|</?(?:think|tool_call|arg_\w+)>")


def layout_for(tool_format, schemas, **fields):
    """Gives a format the framing that it is used with."""
    framing = tool_format.framing or _OWN_FRAMINGS.get(tool_format, framings.THINK)
    if not framing.reasonings:
        fields["reasoning"] = "none"
    return Layout(framing=framing, tool_format=tool_format, schemas=schemas, **fields)


class SmallVocabulary(Vocabulary):
    """Bytes, and the markers of one layout as tokens of one kind. It takes a few milliseconds to make."""

    def __init__(self, folder, layout, kind):
        spellings = ["<unk>", "<s>", "</s>", *sorted(ByteLevel.alphabet())]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: i for i, text in enumerate(spellings)}, []))
        tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(spellings[:3])
        if kind != "text":
            markers = sorted(set(_TOKEN.findall("\n".join(layout.strings()))))
            tokenizer.add_tokens([tokenizers.AddedToken(text, special=kind == "special") for text in markers])
        tokenizer.save(str(folder / "tokenizer.json"))
        self.tokenizer = Tokenizer(folder)
        self.grammars = Grammars(folder, tokenizer.get_vocab_size(), [EOS])


def write_reply(layout, thought="", text="", calls=()):
    """Gives the usual spelling of a reply. Its calls are pairs of a name and arguments."""
    framing = layout.framing
    messages = []
    if thought or layout.reasoning == "begun":
        span = layout.reasoning_markers
        messages.append(("" if layout.reasoning == "begun" else span.start) + thought + span.end)
    if text:
        span = framing.preamble if calls and framing.preamble else framing.answers[0]
        is_followed_by_marker = calls and not span.start
        messages.append(span.start + text + ("" if is_followed_by_marker else span.end))
    if calls:
        messages.append(layout.tool_format.write([{"function": {"name": n, "arguments": a}} for n, a in calls]))
    return framing.header.join(messages)


def parse(layout, chunks):
    """Gives each section's kind or tool, and its text, having checked that the stream adds up to them."""
    parser = Parser(layout)
    pieces = [piece for i, chunk in enumerate(chunks) for piece in parser.add(chunk, i == len(chunks) - 1)]
    streamed = [(s, "".join(text for _, text in group)) for s, group in itertools.groupby(pieces, lambda p: p[0])]
    assert streamed == [(section, section.text) for section in parser.sections]
    return [(section.name or section.kind, section.text) for section in parser.sections]


def read_reply(layout, reply):
    """Gives the reasoning, the text and the calls, having checked that they are the same by the character."""
    sections = parse(layout, [reply])
    assert parse(layout, [*reply, ""]) == sections, reply
    thought, text = ("".join(said for kind, said in sections if kind == wanted) for wanted in ("reasoning", "text"))
    return thought, text, [(name, json.loads(said)) for name, said in sections if name not in ("reasoning", "text")]
