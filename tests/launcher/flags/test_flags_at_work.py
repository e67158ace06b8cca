"""A server that is started as vLLM would be does what its flags say."""

import openai
import pytest

from tests.support import manual, media
from tests.support.server import Server

CONFIG = """\
max-model-len: 1K
async-scheduling: true
served-model-name: loom
chat-template: "{{ mood }}:{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
default-chat-template-kwargs:
  mood: calm
override-generation-config:
  top_k: 1
  max_new_tokens: 6
"""
FLAGS = "--limit_mm_per_prompt.image 1 --limit-mm-per-prompt.video 0 --root-path /llm/ --block-size 16"
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = media.save_multimodal(tmp_path_factory.mktemp("moved"), "llava_onevision")
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(CONFIG)
    with Server(folder, "--config", config, *FLAGS.split()) as running:
        yield running


def chat(server, messages=HELLO, **fields):
    return server.openai.chat.completions.create(model="loom", messages=messages, **fields)


def test_the_file_and_the_line_both_count(moved):
    (model,) = moved.openai.models.list()
    assert (model.id, model.max_model_len) == ("loom", 1024)
    assert moved.log.count("--block-size has no effect here") == 1
    assert moved.log.count("line 2) has no effect here") == 1


def test_a_request_beats_the_default_template_variables(moved):
    def prompt(**fields):
        tokens = moved.http.post("/tokenize", json={"messages": HELLO, **fields}).json()["tokens"]
        return moved.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    assert prompt() == "<s>calm:Hi"
    assert prompt(chat_template_kwargs={"other": 1}) == "<s>calm:Hi"
    assert prompt(chat_template_kwargs={"mood": "wild"}) == "<s>wild:Hi"


def test_a_request_beats_the_default_sampling(moved):
    def text(**fields):
        reply = chat(moved, extra_body={"ignore_eos": True, **fields})
        assert reply.usage.completion_tokens == fields.get("max_tokens", 6)
        return reply.choices[0].message.content

    assert text(seed=1, temperature=2) == text(temperature=0)
    assert text(seed=1, temperature=2, top_k=200, max_tokens=20) != text(temperature=0, max_tokens=20)


def test_each_kind_of_media_has_its_limit(moved):
    image = media.part(media.image_file(media.picture(0)))
    video = media.part(media.video_file([media.picture(0)] * 2), "video")
    assert chat(moved, [{"role": "user", "content": [image]}]).choices
    with pytest.raises(openai.BadRequestError, match=r"image 2.*--limit-mm-per-prompt allows 1"):
        chat(moved, [{"role": "user", "content": [image, image]}])
    with pytest.raises(openai.BadRequestError, match=r"video 1.*--limit-mm-per-prompt allows 0"):
        chat(moved, [{"role": "user", "content": [video]}])


def test_routes_answer_with_and_without_the_root_path(moved):
    paths = ["/v1/models", "/llm/v1/models", "/llm/docs", "/llm/livez", "/llmv1/models", "/llm/llm/v1/models"]
    assert [moved.http.get(path).status_code for path in paths] == [200, 200, 200, 200, 404, 404]


def test_the_manuals_example_of_a_root_path_runs(moved):
    (example,) = [each for each in manual.RUNNABLE if each.page == "https.md" and "--root-path /llm" in each.code]
    assert example.run(moved.url.removeprefix("http://")).count('"data":') == 2


def test_a_missing_route_is_not_called_bad_input(moved):
    assert moved.http.get("/props").json()["error"] == "This server has no route GET /props"
