"""Writes a chat model that needs no download: random weights, a byte-level tokenizer and a template."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.models import save_tiny

SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_chat_model(folder, shape, dtype):
    head_dim = shape["hidden_size"] // shape["num_attention_heads"]
    end_id = SPECIAL_TOKENS.index("<|end|>")
    save_tiny(folder, **shape, head_dim=head_dim, dtype=dtype, initializer_range=0.04, eos_token_id=end_id)
    byte_tokenizer(shape["vocab_size"]).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "pad_token": "<|pad|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def byte_tokenizer(vocab_size):
    """Text becomes a token for each byte. Made-up words fill the vocabulary, so that every id has a text."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{id_}" for id_ in range(len(tokens), vocab_size)]  # Ġ stands for a space
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer
