"""Media in each dialect, as files that people have, from each source, and past each limit."""

import asyncio
import base64
import http.server
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import anthropic
import pytest
from huggingface_hub import InferenceClient
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import media as m
from tests.support.server import Server, wait_for
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.media_sources import Sources
from tokenloom_router.prompts.templates.chat_template import ChatTemplate, media_mark
from tokenloom_router.settings import RouterSettings

FILES = [m.image_file(m.picture(seed)) for seed in range(2)]
ONE, TWO = map(m.data_url, FILES)
VIDEO = m.video_file([m.picture(seed) for seed in range(10)])
PROMPT = "user: <image>Well?.A:"  # what the template makes
PARAMS = {"temperature": 0, "max_new_tokens": 8}
MAX_BYTES = 300_000


class Host(http.server.BaseHTTPRequestHandler):
    seen = []

    def do_GET(self):
        self.seen.append(self.headers["host"] + self.path + self.headers.get("cookie", ""))
        targets = {"/moved": "/one", "/loop": "/loop", "/away": f"http://localhost:{self.server.server_port}/one"}
        self.send_response(302 if self.path in targets else 404 if self.path == "/gone" else 200)
        self.send_header("location", targets.get(self.path, ""))
        self.send_header("set-cookie", "visitor=1")
        self.end_headers()
        time.sleep(2 * (self.path == "/slow"))
        self.wfile.write({"/one": FILES[0], "/large": bytes(MAX_BYTES + 1)}.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    (root / "open").mkdir()
    for path in ("open/a photo.png", "closed.png"):
        (root / path).write_bytes(FILES[0])
    (root / "open/link.png").symlink_to(root / "closed.png")
    return m.save_multimodal(root, "llava_onevision")


@pytest.fixture(scope="module")
def seeing(folder, host):
    sources = [
        "--allowed-media-domains",
        host,
        "--allowed-local-media-path",
        folder / "open",
        "--media-fetch-timeout",
        1,
    ]
    limits = [
        "--max-media-bytes",
        MAX_BYTES,
        "--max-media-pixels",
        10**6,
        "--max-media-seconds",
        5,
        "--max-media-items",
        80,
    ]
    with Server(folder, *sources, *limits, "--max-media-memory", 3 * 10**6, "--admin-key", "k") as running:
        yield running


def native(server, **body):
    return server.post("/generate", **{"text": PROMPT, "sampling_params": PARAMS} | body)


def said(server, image, **body):
    response = native(server, image_data=image, **body)
    assert response.status_code == 200, response.text
    return response.json()["text"]


def test_truncation_drops_old_turns_whose_media_are_too_many(seeing):
    def too_many(question):
        return [question, {"role": "assistant", "content": "Yes."}] * 81 + [question]

    messages = too_many({"role": "user", "content": "Well?", "images": [m.encoded(FILES[0])]})
    asked = {"messages": messages, "options": {"num_predict": 1}, "stream": False}
    assert "may have 80 items" in seeing.post("/api/chat", **asked, truncate=False).json()["error"]
    assert seeing.post("/api/chat", **asked).json().get("eval_count") == 1

    items = too_many(*m.user({"type": "input_image", "image_url": ONE}, "Well?"))
    assert seeing.post("/v1/responses/input_tokens", input=items, truncation="auto").status_code == 200


def test_every_dialect_sees_the_same(seeing):
    expected, messages = said(seeing, ONE), m.user(m.part(ONE), "Well?")
    assert expected != said(seeing, TWO)
    options = {"model": "", "temperature": 0, "max_tokens": 8}
    chat = seeing.openai.chat.completions.create(messages=messages, **options)
    chunks = seeing.openai.chat.completions.create(messages=messages, stream=True, **options)
    items = m.user({"type": "input_image", "image_url": ONE, "detail": "auto"}, "Well?")
    source = {"type": "base64", "media_type": "image/png", "data": m.encoded(FILES[0])}
    blocks, claude = (
        m.user({"type": "image", "source": source}, "Well?"),
        anthropic.Anthropic(base_url=seeing.url, api_key="none"),
    )
    markdown = PROMPT.replace("<image>", f"![]({ONE})")
    image = {"images": [m.encoded(FILES[0])]}
    ollama = {"options": {"temperature": 0, "num_predict": 8}, "stream": False}
    answers = [
        chat.choices[0].message.content,
        "".join(chunk.choices[0].delta.content for chunk in chunks),
        seeing.openai.responses.create(model="", input=items, temperature=0, max_output_tokens=8).output_text,
        claude.messages.create(model="", messages=blocks, max_tokens=8, extra_body={"temperature": 0}).content[0].text,
        InferenceClient(seeing.url).text_generation(markdown, max_new_tokens=8),
        seeing.post("/invocations", messages=messages, **options).json()["choices"][0]["message"]["content"],
        seeing.post("/invocations", text=PROMPT, image_data=ONE, sampling_params=PARAMS).json()["text"],
        seeing.post("/api/chat", messages=[{"role": "user", "content": "Well?", **image}], **ollama).json()["message"][
            "content"
        ],
        seeing.post("/api/generate", prompt="Well?", **image, **ollama).json()["response"],
    ]
    assert "vision" in seeing.post("/api/show").json()["capabilities"]
    assert answers == [expected] * len(answers)

    expanded = seeing.post("/tokenize", messages=messages).json()["tokens"]
    counts = [
        len(expanded),
        len(seeing.post("/tokenize", inputs=markdown).json()),
        len(seeing.post("/chat_tokenize", messages=messages).json()["tokenize_response"]),
        claude.messages.count_tokens(model="", messages=blocks).input_tokens,
    ]
    assert counts == [chat.usage.prompt_tokens] * 4
    for ids in (expanded, seeing.post("/tokenize", prompt=PROMPT).json()["tokens"]):
        assert said(seeing, ONE, text=None, input_ids=ids) == expected
    assert seeing.http.get("/model_info").json()["has_image_understanding"]
    assert seeing.http.get("/info").json()["modalities"] == ["image", "video"]


def test_an_image_in_a_tools_result_is_seen(seeing):
    def answer(data):
        image = {"type": "image", "source": {"type": "base64", "data": m.encoded(data)}}
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        result = m.user({"type": "tool_result", "tool_use_id": "a", "content": [image]})
        return seeing.post("/v1/messages", messages=[*m.user("Go"), call, *result], max_tokens=8, temperature=0).json()[
            "content"
        ]

    assert answer(FILES[0]) != answer(FILES[1])


def test_a_batch_has_its_own_media_for_each_prompt(seeing):
    texts, video = [PROMPT, "Hi", "<image><image>", "<video>"], m.encoded(VIDEO)
    bodies = [{"image_data": {"url": ONE}}, {}, {"image_data": [TWO, ONE]}, {"video_data": video}]
    alone = [native(seeing, text=text, **body).json()["text"] for text, body in zip(texts, bodies, strict=True)]
    data = {"image_data": [ONE, None, [TWO, ONE], []], "video_data": [None, None, None, video]}
    replies = native(seeing, text=texts, **data, modalities=["image", None, "multi-images", "video"]).json()
    assert [reply["text"] for reply in replies] == alone
    assert said(seeing, [ONE, TWO], text=texts[2]) != alone[2]
    assert [reply["text"] for reply in native(seeing, text=[PROMPT] * 2, image_data=ONE).json()] == alone[:1] * 2


def test_allowed_sources(seeing, folder, host):
    path, jpeg = folder / "open/a photo.png", m.image_file(m.picture(0, (8, 8)), "JPEG")
    wrapped = "\n".join(m.encoded(FILES[0]).rstrip("=").partition("A"))
    sources = [wrapped, str(path), path.as_uri(), f"http://{host}/one", f"http://{host}/moved"]
    assert {said(seeing, source) for source in sources} == {said(seeing, ONE)}
    assert said(seeing, m.encoded(jpeg)) == said(seeing, m.data_url(jpeg))  # it starts with a slash


def test_bad_media_is_refused_by_name_and_harms_no_other(seeing, folder, host):
    def image(source):
        return {"image_data": m.data_url(source) if isinstance(source, bytes) else str(source)}

    def video(data):
        return {"text": "<video>", "video_data": m.encoded(data)}

    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{host}/piece.ts\n#EXT-X-ENDLIST\n".encode()
    cases = [
        (image(b"not a picture"), "`image_data` has image 1, which cannot be used: it is none of JPEG"),
        (image(FILES[0][:200]), "truncated"),
        (image("photo.png"), "absolute path"),
        (image(m.image_file(Image.new("1", (1001, 1000)))), "1001x1000 pixels; the limit is 1000000"),
        (image(m.image_file(Image.new("1", (1, 5000)))), "200 times"),
        (image(bytes(MAX_BYTES + 3)), f"limit of {MAX_BYTES} bytes"),
        *[
            (image(folder / name), "no file within")
            for name in ("closed.png", "open/../closed.png", "open/link.png", "open")
        ],
        (image(f"http://{host}/away"), "is not among --allowed-media-domains"),
        (image(f"http://{host}/loop"), "redirects over 3 times"),
        (image(f"http://{host}/gone"), "answers 404"),
        (image(f"http://{host}/large"), f"limit of {MAX_BYTES} bytes"),
        (image(f"http://{host}/slow"), "takes over 1 s"),
        (video(playlist), "`video_data` has video 1"),
        (video(m.sound_file(m.samples(0))), "no video track"),
        (video(m.video_file([m.picture(0)] * 7, fps=1)), "limit of 5 s"),
        ({"audio_data": "AAAA"}, "`audio_data` has audio input, but this model takes only text and image and video"),
        ({"image_data": [ONE, "AAAA"]}, "has image 2"),
        ({"image_data": [ONE, TWO]}, "`text` must have one <image> for each image, but has 1 for 2"),
        ({"image_data": [["A"] * 40_000]}, "may have 32768 items"),
        ({"image_data": [ONE] * 81}, "may have 80 items"),
        ({"image_data": [ONE] * 80}, "there is room for 4096"),
        (image(ONE) | {"sampling_params": {"n": 1000}}, "limit of 3000000 bytes"),
        (image(ONE) | {"modalities": ["video"]}, "`modalities`"),
        (image(ONE) | {"session_params": {"id": "a"}}, "`image_data` cannot be used with"),
        (image(ONE) | {"return_logprob": True, "logprob_start_len": 0}, "`logprob_start_len`"),
    ]
    expected = said(seeing, ONE)
    with ThreadPoolExecutor(4) as pool:
        pairs = [(pool.submit(native, seeing, **body), pool.submit(said, seeing, ONE)) for body, _ in cases]
    for (bad, good), (_, named) in zip(pairs, cases, strict=True):
        assert (bad.result().status_code, named in bad.result().text, good.result()) == (400, True, expected), (
            bad.result().text
        )
    assert not [path for path in Host.seen if path.startswith("localhost") or "piece" in path]
    cut = seeing.post("/generate", inputs=f"![]({ONE})Hi", parameters={"truncate": 9})
    assert (cut.status_code, cut.json()["error"]) == (
        422,
        "Input validation error: `truncate` would cut into the prompt's media",
    )
    assert (
        "`input` has image 1"
        in seeing.post("/v1/responses", input=m.user({"type": "input_image", "image_url": "AAAA"})).text
    )


def test_media_memory_is_shared_and_given_back(seeing):
    many = {"text": PROMPT, "image_data": ONE, "sampling_params": {"n": 90, "max_new_tokens": 1}}
    long = many | {"sampling_params": {"n": 90, "max_new_tokens": 3000, "ignore_eos": True}}
    with seeing.raw_post("/generate", **long, stream=True):
        wait_for(lambda: seeing.load()["open_sequences"])
        assert seeing.post("/generate", **many).status_code == 503  # SGLang's status for it
        assert native(seeing, text="Hi").status_code == 200
    seeing.wait_until_idle()
    assert seeing.post("/generate", **many).status_code == 200


def test_ordinary_markdown_stays_text(seeing, server):
    def is_text(to, text):
        spans = to.post("/tokenize", inputs=text).json()
        return [span["id"] for span in spans] == to.post("/tokenize", prompt=text).json()["tokens"]

    assert is_text(seeing, "![badge](https://example.com/a.png) ![](docs/b.png) ![]()")
    assert is_text(server, "![](https://example.com/a.png)")
    refusal = server.post("/generate", inputs=f"![]({ONE})Hi")
    assert refusal.status_code == 422 and "`inputs` has image input, but this model takes only text" in refusal.text


def test_new_weights_replace_the_media_encoder_too(seeing, folder, tmp_path):
    def update(path):
        body = {"model_path": str(path)}
        return seeing.http.post(
            "/update_weights_from_disk", json=body, headers={"authorization": "Bearer k"}
        ).status_code

    before, tensors = said(seeing, ONE), load_file(folder / "model.safetensors")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    save_file(
        {name: -value if "projector" in name else value for name, value in tensors.items()},
        tmp_path / "model.safetensors",
    )
    assert update(tmp_path) == 200 and said(seeing, ONE) != before
    assert update(tmp_path / "open") == 400
    assert update(folder) == 200 and said(seeing, ONE) == before


def test_urls_and_paths_are_off_by_default(folder, host):
    for source, flag in [
        (f"http://{host}/one", "--allowed-media-domains"),
        (str(folder / "closed.png"), "--allowed-local"),
    ]:
        with pytest.raises(InvalidRequest, match=f"needs {flag}"):
            asyncio.run(Sources(RouterSettings()).read(source, int))


def test_no_cookie_passes_from_one_fetch_to_the_next(host):
    async def fetch():
        sources = Sources(RouterSettings(allowed_media_domains=[host]))
        for path in ("one", "moved"):
            await sources.read(f"http://{host}/{path}", lambda _: None)

    asyncio.run(fetch())
    assert not [path for path in Host.seen if "visitor" in path]


def test_a_text_model_loads_neither_pillow_nor_transformers(seeing, server):
    def loaded(running):
        paths = "".join(mapped.path for child in running.children() for mapped in child.memory_maps())
        return [package in paths for package in ("/PIL/", "/scipy/")]  # the second comes with transformers

    assert (loaded(server), loaded(seeing)) == ([False, False], [True, True])


def test_a_template_that_takes_only_strings_gets_markers():
    template, image = ChatTemplate("{{ 'U:' + messages[0].content }}", {}), pb.Modality(marker="<i>", framed="[<i>]")
    assert (
        template.render([{"role": "user", "content": f"a{media_mark('image')}b"}], {}, False, {"image": image})
        == "U:a[<i>]b"
    )


def test_data_urls_as_people_write_them():
    data = random.Random(0).randbytes(100_001)
    text = base64.b64encode(data).decode()
    sources = Sources(RouterSettings(max_media_bytes=len(data)))
    for source in [
        f" data:image/png;base64,{text}\n",
        f"DATA:IMAGE/PNG;BASE64,{text}",
        f"data:image/png; charset=utf-8; base64, {text}",
        f"data:image/png;base64,{quote(text, safe='')}",
        f"data:image/png,{quote(data)}",
        f"data:image/png,{text}",
        f"data:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        quote(base64.encodebytes(data)),
    ]:
        held = []
        assert asyncio.run(sources.read(source, held.append)) == data, source[:40]
        assert sum(held) == len(data)
    with pytest.raises(InvalidRequest, match="over the limit"):
        asyncio.run(sources.read(f"data:image/png,{quote(data)}a", held.append))
