"""A short-lived process that writes `tokenizer.json` for a checkpoint without one. That takes transformers."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, processors
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.mistral.tokenizer import MistralConverter

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import KIMI_SPLIT, LLAMA3_SPLIT, TEKKEN, TIKTOKEN, read_json, tokenizer_file, tokenizer_source

# A tekken.json that lists no special tokens, such as that of Devstral Small 2505, has these.
FIRST_TEKKEN_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
FIRST_TEKKEN_TOKENS += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"]
FIRST_TEKKEN_TOKENS += ["[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
FIRST_TEKKEN_TOKENS += ["[TOOL_CONTENT]"]

# A tiktoken.model does not say how text is split into words. The code that comes with it does.
SPLIT_BY_CODE = {
    "tokenization_kimi.TikTokenTokenizer": KIMI_SPLIT,
    "tokenization_moonshot.TikTokenTokenizer": KIMI_SPLIT,
    None: LLAMA3_SPLIT,  # as transformers assumes
}


def main(folder: str, trusts: bool, on_ready: Callable[[], None]) -> None:
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # or tiktoken would keep a copy by its path, and miss a change of the file
    source = tokenizer_source(Path(folder))
    try:
        if source.name == TEKKEN:
            backend = _from_tekken(source)
        elif source.name == TIKTOKEN:
            backend = _from_tiktoken(source)
        else:
            backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts).backend_tokenizer
    except Exception as error:
        raise StartupError(f"Cannot convert the tokenizer in {folder}: {error}") from None
    target = tokenizer_file(Path(folder))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(f".{os.getpid()}.partial")  # so that no other start reads half a file
    partial.write_text(backend.to_str(), encoding="utf-8")
    partial.replace(target)
    on_ready()


def _from_tekken(path: Path) -> Tokenizer:
    """Convert Mistral's format. The converter needs a list of special tokens, and adds no <s> to a text."""
    tekken = read_json(path)
    if not tekken.get("special_tokens"):
        tekken["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(FIRST_TEKKEN_TOKENS)]
    with tempfile.NamedTemporaryFile("w") as completed:
        completed.write(json.dumps(tekken))
        completed.flush()
        backend: Tokenizer = MistralConverter(completed.name).converted()
    add_bos = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", backend.token_to_id("<s>"))])
    backend.post_processor = processors.Sequence([backend.post_processor, add_bos])
    return backend


def _from_tiktoken(path: Path) -> Tokenizer:
    """Convert a tiktoken file, which has only the ordinary tokens.

    The added tokens of tokenizer_config.json follow them, and gaps between those are filled with reserved ones.
    """
    config = read_json(path.with_name("tokenizer_config.json"), required=False)
    classes = config.get("auto_map") or {}
    if isinstance(classes, dict):
        classes = classes.get("AutoTokenizer") or []
    code = next((name.rpartition("--")[2] for name in classes if name), None)  # a repository may come before the --
    if code not in SPLIT_BY_CODE:
        raise ValueError(f"it is not known how {code} splits text; add a tokenizer.json to the folder")
    backend: Tokenizer = TikTokenConverter(str(path), SPLIT_BY_CODE[code]).converted()
    added = {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
    tokens = []
    for id_ in range(backend.get_vocab_size(), max(added, default=0) + 1):
        reserved = {"content": f"<|reserved_token_{id_}|>", "special": True}
        tokens.append(AddedToken(**added.get(id_, reserved)))
    backend.add_tokens(tokens)
    return backend
