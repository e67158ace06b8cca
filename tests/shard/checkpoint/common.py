import json
import shutil

from safetensors.torch import save_file

from tests.support.engines import generate, random_ids, sequence
from tokenloom_shard.checkpoint.reader import Checkpoint


def read_whole(checkpoint):
    return {name: stored[...] for name, stored in checkpoint.state_dict().items()}


def twin(plain, weights, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "twin")
    save_file(weights, folder / "model.safetensors")
    return folder


def reply(engine):
    return generate(engine, [sequence(random_ids(20), 4, prompt_from=1)])[0]


def logprobs(output):
    return [token.logprob for token in [*output.prompt_tokens, *output.tokens]]


def one_layer(folder, config, tensors, name="layer"):
    save_file({f"{name}.{key}": value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return Checkpoint(folder)
