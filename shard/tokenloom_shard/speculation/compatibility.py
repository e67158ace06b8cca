"""Whether a model can speculate, and whether another can draft for it."""

import logging
from pathlib import Path

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import ModelConfig, NetworkConfig, read_config
from tokenloom_shard.model.network import Network
from tokenloom_text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def check_can_speculate(network: Network) -> None:
    if pooling_config := network.config.pooling:
        raise StartupError(f"--speculate needs a model that generates, and this one's task is {pooling_config.task}")
    if not network.cache_specs:
        raise StartupError(
            "--speculate needs the paged cache: this model keeps its own, which cannot take a draft back"
        )
    if not network.kernels.batch_invariant and network.group.rank == 0:
        log.warning("This model's last bits vary with the batch here, so they also vary with the drafts")


def draft_config(folder: Path) -> ModelConfig:
    try:
        config = read_config(folder, "generate")
    except StartupError as error:
        raise StartupError(f"--draft-model cannot be used: {error}") from None
    if not isinstance(config, ModelConfig):
        raise StartupError(f"--draft-model must be one that tokenloom's own decoder runs, but {config.reason}")
    return config


def check_vocabulary(draft_folder: Path, draft: NetworkConfig, folder: Path, target: NetworkConfig) -> None:
    """The two may differ in padding and in added tokens, as the sizes and tunings of one family do."""
    problem = "--draft-model needs the model's vocabulary, but"
    try:
        ours, theirs = Tokenizer(draft_folder), Tokenizer(folder)
    except StartupError:  # a shard works without one
        if draft.vocab_size != target.vocab_size:
            raise StartupError(f"{problem} it has {draft.vocab_size} tokens, not {target.vocab_size}") from None
        return
    added = {*ours.added_tokens().values(), *theirs.added_tokens().values()}
    for id_ in range(max(draft.vocab_size, target.vocab_size)):
        if ours.spelling(id_) != theirs.spelling(id_) and id_ not in added:
            raise StartupError(f"{problem} its token {id_} is {ours.spelling(id_)!r}, not {theirs.spelling(id_)!r}")
