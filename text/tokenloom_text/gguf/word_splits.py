"""How each byte-level vocabulary cuts a text into words. A GGUF file has only a name for that."""

from typing import NamedTuple

from tokenloom_text.files import KIMI_SPLIT, LLAMA3_SPLIT


class WordSplit(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    takes_whole_words: bool = False  # a word that is a token is taken as one, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = LLAMA3_SPLIT.replace(r"\p{N}{1,3}", r"\p{N}")
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# Letters that have a case, but for those of phonetics and mathematics, and of Georgian's everyday script.
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10D0}-\x{10FF}\x{1D400}-\x{1D7FF}]]"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_CASED}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _EAST_ASIAN,
    r"\p{N}+",
)

_BY_NAMES = {
    "gpt-2 phi-2 gigachat mellum a.x-4.0 exaone4 trillion granite-docling": WordSplit((_GPT2,)),
    "roberta-bpe jina-v2-code jina-v2-de jina-v2-es olmo mpt modern-bert": WordSplit((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": WordSplit((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": WordSplit(
        (LLAMA3_SPLIT,), takes_whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": WordSplit((LLAMA3_SPLIT,)),
    "glm4 glm5": WordSplit((LLAMA3_SPLIT,), takes_whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open": WordSplit((_QWEN2,)),
    "qwen35": WordSplit((_QWEN35,)),
    "gpt-4o llama4 kanana2 minimax-m2": WordSplit((_O200K,)),
    "tekken pixtral": WordSplit((_TEKKEN,), takes_whole_words=True, adds_bos=True),
    "kimi-k2": WordSplit((KIMI_SPLIT,), takes_whole_words=True),
    "deepseek-v3 hunyuan-dense joyai-llm": WordSplit(_DEEPSEEK_V3),
    "deepseek-llm": WordSplit(_DEEPSEEK_LLM),
    "deepseek-coder": WordSplit((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    "minicpm5": WordSplit((r"\p{N}{1,3}", LLAMA3_SPLIT), takes_whole_words=True),
}
WORD_SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}
