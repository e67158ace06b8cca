"""Real weights of other families over HTTP, in float32, against transformers' `generate`."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from tests.support.models import edit_json, oracle
from tests.support.server import Server, failure
from tokenloom_launcher.downloads.models import find_model

rarely = pytest.mark.skipif(not os.environ.get("ALL_MODELS"), reason="set ALL_MODELS=1")
PROMPTS = [
    "Translate to German: The house is wonderful, and so is the garden.",
    "The capital of France is",
    "Summarize: Tea was first drunk in China, reached Europe by ship, and is now grown on five continents.",
    "def fibonacci(n):",
]
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_id", "path"),
    [
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", "tokenloom's own decoder", marks=rarely),
        pytest.param("openai-community/gpt2", "with our paged cache", marks=rarely),
        ("google/flan-t5-small", "in padded batches"),
    ],
)
def test_greedy_text_is_that_of_transformers(model_id, path):
    folder = find_model(model_id, None)
    with Server(model_id, "--dtype", "float32") as server, ThreadPoolExecutor() as pool:
        assert path in server.log
        asked = {"max_new_tokens": 24}
        texts = list(pool.map(lambda text: server.post("/generate", inputs=text, parameters=asked).json(), PROMPTS))
        stream = server.openai.completions.create(
            model="tgi", prompt=PROMPTS[0], max_tokens=24, temperature=0, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in stream) == texts[0]["generated_text"]
    model, tokenizer = oracle(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for prompt, ours in zip(PROMPTS, texts, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, **asked, do_sample=False)[0]
        new = ids if model.config.is_encoder_decoder else ids[inputs.input_ids.shape[1] :]
        assert ours["generated_text"] == tokenizer.decode(
            new, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


@pytest.fixture
def own_code(tiny_chat, tmp_path):
    """A model's folder, and the file that its code makes when it runs."""
    folder, mark = shutil.copytree(tiny_chat, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close(){OWN_CODE}")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    return folder, mark


@pytest.mark.slow
def test_a_models_own_code_cannot_be_split_or_quantised(own_code):
    folder, mark = own_code
    assert "one shard only" in failure(folder, "--trust-remote-code", "--num-shard", 2)
    assert "checkpoint is not quantised" in failure(folder, "--trust-remote-code", "--quantize", "awq")
    assert not mark.exists()


def test_a_models_own_code_runs_only_when_trusted(own_code, tmp_path):
    folder, mark = own_code
    assert "--trust-remote-code" in failure(folder)
    assert not mark.exists()
    with Server(folder, "--trust-remote-code", env={"HF_MODULES_CACHE": str(tmp_path / "code")}) as server:
        assert server.post("/generate", inputs="Hi", parameters={"max_new_tokens": 2}).status_code == 200
    assert mark.exists()
