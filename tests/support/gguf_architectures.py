"""Tiny GGUF models of every architecture, made again from what was recorded of them in `gguf_architectures.jsonl`.

A record has the metadata and the tensors' names and shapes that llama.cpp's converter wrote for one of our tiny models.
Two have keys added, without which llama.cpp would not load one (a `q_lora_rank` of 0) or scale the other's queries.
The weights are seeded noise. Its `outputs` are what llama.cpp computed for `PROMPT` from the file that `save_recorded`
writes, in float32: the next logprobs of the first ids, the start of a normalised embedding, or a reranker's score.
"""

import json
import zlib
from pathlib import Path

import numpy as np

from tests.support.gguf_files import write_folder, write_gguf
from tokenloom_text.gguf.architectures import config_of
from tokenloom_text.gguf.architectures.pooling import pooling_files
from tokenloom_text.gguf.header import Header, TensorInfo
from tokenloom_text.gguf.reader import read_header

PROMPT = [3 + 37 * index % 298 for index in range(70)]  # past every window, and every rope's original context
RECORDS = {record["name"]: record for record in map(json.loads, Path(__file__).with_suffix(".jsonl").open())}


def metadata_of(record):
    """A record leaves the architecture's name out of its keys."""
    return {f"{record['architecture']}.{key}": value for key, value in record["metadata"].items()}


def tensors_of(record):
    """A record has the values of the tensors that describe a rope."""
    tensors = {name: _noise(name, shape) for name, shape in record["shapes"].items()}
    return tensors | {name: np.array(values, np.float32) for name, values in record.get("values", {}).items()}


def _noise(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))  # numpy promises never to change this stream
    noise = rng.standard_normal(shape)
    if name.endswith("ssm_a"):
        values = -np.exp(noise - 1.5)
    elif name.endswith((".bias", "sinks.weight")):
        values = 0.3 * noise
    elif "norm" in name or "scale" in name or name.endswith("ssm_d"):
        values = 1 + 0.2 * noise
    else:
        values = 1.5 * noise / np.sqrt(shape[-1])
    return values.astype(np.float32)


def header_of(name, changes=None, without=()):
    """Give a record's header without writing a file. `changes` are to its keys, of which None removes one."""
    record = RECORDS[name]
    metadata = metadata_of(record | {"metadata": record["metadata"] | (changes or {})})
    tensors = {name: TensorInfo(0, 0, "F32", tuple(shape)) for name, shape in record["shapes"].items()}
    return Header(
        record["architecture"],
        {key: value for key, value in metadata.items() if value is not None},
        {name: tensor for name, tensor in tensors.items() if name not in without},
    )


def save_recorded(folder, record, tensors=None):
    """Write a record's file, and give a folder that serves it."""
    folder.mkdir(exist_ok=True)
    metadata = metadata_of(record) | record.get("other_metadata", {})
    return folder_for(
        write_gguf(folder / "model.gguf", record["architecture"], metadata, tensors or tensors_of(record))
    )


def folder_for(path):
    """Make the folder of a file that has no tokenizer."""
    header = read_header(path)
    configs = path.parent / "configs"
    for name, content in ({"config.json": config_of(header)} | pooling_files(header)).items():
        (configs / name).parent.mkdir(parents=True, exist_ok=True)
        (configs / name).write_text(json.dumps(content, allow_nan=False))
    return write_folder(path.parent / "converted", path, configs)
