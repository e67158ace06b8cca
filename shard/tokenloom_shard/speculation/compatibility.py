"""Whether one model can draft for another."""

from pathlib import Path

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import ModelConfig, NetworkConfig, read_config
from tokenloom_text.tokenizer import Tokenizer


def draft_config(folder: Path) -> ModelConfig:
    try:
        config = read_config(folder, "generate")
    except StartupError as error:
        raise StartupError(f"--draft-model cannot be used: {error}") from None
    if not isinstance(config, ModelConfig):
        raise StartupError(f"--draft-model must be one that tokenloom's own decoder runs, but {config.reason}")
    return config


def check_vocabulary(draft_folder: Path, draft: NetworkConfig, folder: Path, target: NetworkConfig) -> None:
    """Refuse a draft model with other tokens. The two may differ in padding and added tokens, as a family's do."""
    problem = "--draft-model needs the model's vocabulary, but"
    try:
        ours = Tokenizer(draft_folder)
        theirs = Tokenizer(folder)
    except StartupError:  # a shard works without one
        if draft.vocab_size != target.vocab_size:
            raise StartupError(f"{problem} it has {draft.vocab_size} tokens, not {target.vocab_size}") from None
        return
    added = {*ours.added_tokens().values(), *theirs.added_tokens().values()}
    for id_ in range(max(draft.vocab_size, target.vocab_size)):
        if ours.spelling(id_) != theirs.spelling(id_) and id_ not in added:
            raise StartupError(f"{problem} its token {id_} is {ours.spelling(id_)!r}, not {theirs.spelling(id_)!r}")
