"""Models that embed or classify: BERT's architecture, and the pooling that any architecture may ask for."""

from typing import Any

from gguf import PoolingType

from tokenloom_text.gguf.architectures.common import sizes_of
from tokenloom_text.gguf.architectures.metadata import Metadata, Values
from tokenloom_text.gguf.header import GgufError, Header

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_CLASSIFIER = "cls.output.weight"


def bert(metadata: Metadata) -> Values:
    """RoBERTa's files have this architecture too. Their table of positions is cut, so that it starts as BERT's does."""
    metadata.ignore("attention.causal", "attention.head_count_kv", "attention.key_length", "attention.value_length")
    has_segments = metadata.has_tensor("token_types.weight")
    return sizes_of(metadata) | {
        "model_type": "bert" if has_segments else "distilbert",
        "intermediate_size": metadata.count("feed_forward_length"),
        "layer_norm_eps": metadata.number("attention.layer_norm_epsilon"),
        "max_position_embeddings": _num_rows(metadata, "position_embd.weight"),
        "type_vocab_size": _num_rows(metadata, "token_types.weight") if has_segments else 0,
    }


def task_of(metadata: Metadata, is_encoder: bool) -> Values:
    """Give the keys of config.json from which the task is told. Only the end of the class's name counts."""
    pooling = metadata.count("pooling_type", PoolingType.NONE)
    if pooling not in list(PoolingType):
        raise metadata.refusal("pooling_type", "which is not supported")
    if pooling == PoolingType.RANK or metadata.has_tensor(_CLASSIFIER):
        return _classifier(metadata, is_encoder)
    metadata.ignore("classifier.")
    if is_encoder:
        return {"architectures": ["GgufModel"]}
    if not metadata.flag("attention.causal", True):
        return {"architectures": ["GgufModel"], "is_causal": False}
    return {"architectures": ["GgufModel" if pooling else "GgufForCausalLM"]}


def pooling_files(header: Header) -> dict[str, Any]:
    """Give the JSON files, by their paths, in which sentence-transformers would describe the file's pooling.

    A file does not say whether its embeddings are normalised. They are, as they are by default in llama.cpp's server.
    """
    mode = _MODES.get(header.metadata.get(f"{header.architecture}.pooling_type", PoolingType.NONE))
    if mode is None or _CLASSIFIER in header.tensors:
        return {}
    return {
        "modules.json": [{"type": "Transformer"}, {"type": "Pooling", "path": "pooling"}, {"type": "Normalize"}],
        "pooling/config.json": {"pooling_mode": mode},
    }


def _classifier(metadata: Metadata, is_encoder: bool) -> Values:
    if not is_encoder:
        raise GgufError("it is a decoder with a head for ranking, which is served only from safetensors")
    if not metadata.has_tensor("cls.weight"):
        raise GgufError("its classifier lacks the layer before the last (cls.weight), which BERT's converter drops")
    num_labels = _num_rows(metadata, _CLASSIFIER)
    labels = metadata.texts("classifier.output_labels")
    config: Values = {"architectures": ["GgufForSequenceClassification"], "num_labels": num_labels}
    if len(labels) == num_labels:
        config["id2label"] = {str(index): label for index, label in enumerate(labels)}
    return config


def _num_rows(metadata: Metadata, name: str) -> int:
    """A matrix of one row may be stored as a vector."""
    shape = metadata.shape(name)
    return shape[0] if len(shape) > 1 else 1
