"""Describes a GGUF file's tokenizer as the `tokenizers` library reads it from tokenizer.json."""

import base64
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from gguf import TokenType

from tokenloom_text.gguf.header import GgufError, Header, check_count
from tokenloom_text.gguf.vocabulary import KEY, MAX_CHARACTERS, Vocabulary
from tokenloom_text.gguf.word_splits import WORD_SPLITS

Json = dict[str, Any]

SPACE = "▁"  # as SentencePiece spells one
MAX_MERGES = 2**21  # Gemma has a quarter of that
MAX_MERGED_CHARACTERS = 256  # SentencePiece's own tokens have at most 16, unless a user has defined them
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def tokenizer_of(header: Header, vocabulary: Vocabulary) -> Json:
    if vocabulary.model not in _KINDS:
        raise GgufError(f"its tokenizer is of the kind {vocabulary.model!r:.50}; the known are {', '.join(_KINDS)}")
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(header, vocabulary),
        "post_processor": _framing(header, vocabulary),
        **_KINDS[vocabulary.model](header, vocabulary),
    }


def first_token_id(header: Header, vocabulary: Vocabulary) -> int | None:
    """Give the token that goes before every text, if one does."""
    adds_bos = header.value(KEY + "add_bos_token", bool)
    if vocabulary.model in ("gemma4", "bert"):  # the first files of Gemma 4 deny it by mistake
        adds_bos = True
    elif adds_bos is None:
        split = WORD_SPLITS.get(header.value(KEY + "pre", str) or "")
        adds_bos = vocabulary.model == "llama" or bool(split and split.adds_bos)
    return vocabulary.role_id("bos") if adds_bos else None


def _last_token_id(header: Header, vocabulary: Vocabulary) -> int | None:
    if vocabulary.model == "bert":
        return vocabulary.role_id("seperator")
    adds_eos = header.value(KEY + "add_eos_token", bool)
    if adds_eos is None:
        adds_eos = vocabulary.model == "t5"
    return vocabulary.role_id("eos") if adds_eos else None


def _framing(header: Header, vocabulary: Vocabulary) -> Json:
    """Say which tokens go around one text, and around a pair."""
    first = first_token_id(header, vocabulary)
    last = _last_token_id(header, vocabulary)

    def token(id_: int | None, token_type: int = 0) -> list[Json]:
        return [] if id_ is None else [{"SpecialToken": {"id": str(id_), "type_id": token_type}}]

    def text(name: str, token_type: int = 0) -> Json:
        return {"Sequence": {"id": name, "type_id": token_type}}

    single = [*token(first), text("A"), *token(last)]
    if vocabulary.model == "bert":
        second = [text("B", 1), *token(last, 1)]
    else:  # RoBERTa and its like have the last token twice between a pair
        second = [*token(first if last is None else last), text("B"), *token(last)]
    used = [id_ for id_ in (first, last) if id_ is not None]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + second,
        "special_tokens": {
            str(id_): {"id": str(id_), "ids": [id_], "tokens": [vocabulary.tokens[id_]]} for id_ in used
        },
    }


def _added_tokens(header: Header, vocabulary: Vocabulary) -> list[Json]:
    # The format cannot say that the markers of Phi-3 swallow the whitespace that follows them.
    is_phi3 = header.architecture == "phi3" and vocabulary.model == "llama"
    added = []
    for id_ in filter(vocabulary.is_added, range(len(vocabulary.tokens))):
        token = vocabulary.tokens[id_]
        added.append(
            {
                "id": id_,
                "content": token,
                "special": vocabulary.is_special(id_),
                "rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
                "lstrip": False,
                "single_word": False,
                "normalized": False,
            }
        )
    return added


def _byte_level(header: Header, vocabulary: Vocabulary) -> Json:
    """Describe BPE over bytes, as GPT-2 began it."""
    name = header.value(KEY + "pre", str)
    if name == "gemma4":
        return _gemma4(header, vocabulary)
    if name in (None, "default"):
        raise GgufError(f"it does not say in `{KEY}pre` how text is cut into words; get a file that was made later")
    if name not in WORD_SPLITS:
        raise GgufError(f"`{KEY}pre` is {name!r:.50}, and it is not known how that cuts text into words")
    split = WORD_SPLITS[name]
    is_nfc = header.value(KEY + "normalizer.nfc", bool)
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    return {
        "normalizer": {"type": "NFC"} if is_nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, _BYTE_LEVEL]},
        "model": {
            "type": "BPE",
            "ignore_merges": split.takes_whole_words,
            "vocab": vocabulary.ids,
            "merges": _listed_merges(header, vocabulary),
        },
        "decoder": _BYTE_LEVEL,
    }


def _gemma4(header: Header, vocabulary: Vocabulary) -> Json:
    return _over_characters(vocabulary, _listed_merges(header, vocabulary), first_space="never")


def _sentencepiece(header: Header, vocabulary: Vocabulary) -> Json:
    first_space = header.value(KEY + "metaspace.prepend_scheme", str) or "always"
    if header.value(KEY + "add_space_prefix", bool) is False:
        first_space = "never"
    return _over_characters(vocabulary, _scored_merges(vocabulary), first_space)


def _over_characters(vocabulary: Vocabulary, merges: list[tuple[str, str]], first_space: str) -> Json:
    """Describe BPE over characters, which spells those that it lacks as bytes.

    `first_space` says whether a space is put before a text: "never", only at the "first" of its stretches between
    added tokens, or "always".
    """
    normalizers = [_replacement(" ", SPACE)]
    decoders = [_replacement(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    pre_tokenizer = None
    if first_space == "first":
        pre_tokenizer = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
    elif first_space != "never":
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
    if first_space != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocabulary.role_id("unknown")
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": None if unknown is None else vocabulary.tokens[unknown],
            "fuse_unk": True,
            "vocab": vocabulary.ids,
            "merges": merges,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replacement(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _listed_merges(header: Header, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Give the file's merges, but for any whose tokens it lacks, which the library would refuse."""
    ids = vocabulary.ids
    listed = header.array(KEY + "merges", str)
    _check_merges(len(listed), sum(map(len, listed)))
    merges = []
    for merge in listed:
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    if not merges and KEY + "merges" not in header.metadata:
        raise GgufError(f"it has no `{KEY}merges`, which its tokenizer needs")
    return merges


def _scored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece lists no merges. It joins whichever two neighbours make the token with the highest score."""
    ids = vocabulary.ids
    has_scores = len(set(vocabulary.scores)) > 1  # a converter that had none leaves the tokens in their order
    ranked = []
    num_characters = 0
    for token, id_ in ids.items():
        if vocabulary.types[id_] != TokenType.NORMAL or len(token) > MAX_MERGED_CHARACTERS:
            continue
        rank = -vocabulary.scores[id_] if has_scores else id_
        for cut in range(1, len(token)):
            if token[:cut] in ids and token[cut:] in ids:
                order = (rank, -cut)  # among equals, such as runs of spaces, the left one keeps growing
                ranked.append((order, (token[:cut], token[cut:])))
                num_characters += len(token)
        _check_merges(len(ranked), num_characters)  # long tokens that are parts of each other would make gigabytes
    return [merge for _, merge in sorted(ranked, key=itemgetter(0))]


def _check_merges(count: int, num_characters: int) -> None:
    check_count(count, MAX_MERGES, "merges")
    check_count(num_characters, MAX_CHARACTERS, "characters in its merges")


def _wordpiece(header: Header, vocabulary: Vocabulary) -> Json:
    """GGUF marks the tokens that begin a word, where WordPiece marks those that go on with one."""

    def spelling(token: str, id_: int) -> str:
        if vocabulary.is_added(id_) or (token.startswith("[") and token.endswith("]")):
            return token
        return token.removeprefix(SPACE) if token.startswith(SPACE) else f"##{token}"

    ids = {spelling(token, id_): id_ for token, id_ in vocabulary.ids.items()}
    unknown = _unknown_id(vocabulary)
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": header.value(KEY + "normalizer.lowercase", bool) is not False,
            "strip_accents": header.value(KEY + "normalizer.strip_accents", bool),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": spelling(vocabulary.tokens[unknown], unknown),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _unigram(header: Header, vocabulary: Vocabulary) -> Json:
    """Describe SentencePiece's other model, which XLM-RoBERTa has."""
    normalizers: list[Json] = []
    if table := header.array(KEY + "precompiled_charsmap", int):
        data = bytes(byte % 256 for byte in table)
        trie_bytes = int.from_bytes(data[:4], "little")
        if not 0 < trie_bytes <= len(data) - 4:  # the library would panic
            raise GgufError(f"`{KEY}precompiled_charsmap` is damaged")
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(data).decode()})
    if header.value(KEY + "remove_extra_whitespaces", bool):
        normalizers.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
    first_space = "always" if header.value(KEY + "add_space_prefix", bool) else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": first_space, "split": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": spaces,
        "model": {
            "type": "Unigram",
            "unk_id": _unknown_id(vocabulary),
            "vocab": list(zip(vocabulary.tokens, vocabulary.scores, strict=True)),
        },
        "decoder": spaces,
    }


def _unknown_id(vocabulary: Vocabulary) -> int:
    id_ = vocabulary.role_id("unknown")
    if id_ is None:
        raise GgufError(f"`{KEY}unknown_token_id` names no token, and its tokenizer needs one")
    return id_


_KINDS: dict[str, Callable[[Header, Vocabulary], Json]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}
