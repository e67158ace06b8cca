"""Adapters over HTTP."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL, oracle, oracle_logprobs, save_adapter
from tests.support.server import Server, failure, wait_for

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def folders(tiny_chat, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("adapter"), tiny_chat, seed, 1) for seed in range(3)]


@pytest.fixture(scope="module")
def host(tiny_chat, folders):
    flags = ["--lora-adapters", f"a={folders[0]}, b={folders[1]}", "--admin-key", "k", "--served-model-name", "base"]
    with Server(tiny_chat, *flags) as server:
        yield server


def admin(server, path, method="POST", **body):
    return server.http.request(method, path, json=body, headers={"authorization": "Bearer k"})


def text_of(server, model, prompt=PROMPT, **fields):
    reply = server.post(
        "/v1/completions", **{"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 6} | fields
    )
    return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code


@pytest.fixture(scope="module")
def real(smol, tmp_path_factory):
    options = [{"r": 16, "lora_alpha": 32}, {"target_modules": None}, {"r": 5, "use_rslora": True}]
    return {
        f"n{i}": save_adapter(tmp_path_factory.mktemp("real"), smol, i, 0.03, **one) for i, one in enumerate(options)
    }


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_three_adapters_and_the_base_in_one_batch_match_peft(smol, real, shards):
    modules = [json.dumps({"name": name, "path": str(folder)}) for name, folder in real.items()]
    names, ids = [None, *real], [504, 3575, 282, 4649, 314]
    with Server(SMOL, "--dtype", "float32", "--num-shard", shards, "--lora-modules", *modules) as server:
        params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        replies = server.post(
            "/generate", input_ids=[ids] * 4, lora_path=names, sampling_params=params, return_logprob=True
        ).json()
        assert server.load()["steps"] == 8
    assert len({reply["meta_info"]["output_token_logprobs"][0][0] for reply in replies}) == 4
    for name, reply in zip(names, replies, strict=True):
        expected = oracle_logprobs(oracle(smol, adapter=real.get(name)), ids + reply["output_ids"])[4:-1].max(1)
        assert reply["output_ids"] == expected.indices.tolist()
        ours = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        print(f"largest difference: {max(abs(a - b) for a, b in zip(ours, expected.values, strict=True)):.1e}")
        assert ours == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_every_dialect_picks_the_same_adapter_and_refuses_an_unknown_one(host):
    def through_each(name):
        params, header = {"temperature": 0, "max_new_tokens": 6}, {"x-amzn-sagemaker-adapter-identifier": name}
        completion = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6}
        return [
            *(host.post("/v1/completions", **completion, **{key: name}) for key in ("model", "lora_path")),
            host.post("/v1/completions", **completion, model=f"base:{name}"),
            host.post("/generate", inputs=PROMPT, parameters=params | {"adapter_id": name}),
            *(
                host.post("/generate", text=PROMPT, sampling_params=params, **{key: name})
                for key in ("lora_path", "lora_id")
            ),
            *(
                host.http.post("/invocations", json=body, headers=header)
                for body in (completion, {"inputs": PROMPT, "parameters": params})
            ),
            host.post("/invocations", **completion, model=name),
            host.post("/invocations", inputs=PROMPT, parameters=params, model=name),
        ]

    expected = text_of(host, "a")
    assert len({expected, text_of(host, "b"), text_of(host, "base")}) == 3
    assert all(json.dumps(expected, ensure_ascii=False) in reply.text for reply in through_each("a"))
    assert [(r.status_code, "nope" in r.text) for r in through_each("nope")] == [
        (s, True) for s in (404, 400, 404, 422, 400, 400, 404, 404, 404, 404)
    ]
    assert text_of(host, "a", lora_path="b") == 400
    assert host.post("/generate", text=PROMPT, lora_path="a", lora_id="b").status_code == 400
    assert [(card.id, card.parent) for card in host.openai.models.list()] == [
        ("base", None),
        ("a", "base"),
        ("b", "base"),
    ]


def test_each_dialects_routes_load_and_unload(host, folders):
    body, expected = {"lora_name": "c", "lora_path": str(folders[0])}, text_of(host, "a")
    assert host.post("/v1/load_lora_adapter", **body).status_code == 401
    for prefix in ("/v1", ""):
        assert [admin(host, f"{prefix}/load_lora_adapter", **body).status_code for _ in range(2)] == [200, 400]
        assert text_of(host, "c") == expected
        assert admin(host, f"{prefix}/unload_lora_adapter", lora_name="c").status_code == 200
        assert text_of(host, "c") == 404
    assert admin(host, "/unload_lora_adapter", lora_name="c").json()["loaded_adapters"].keys() == {"a", "b"}
    assert admin(host, "/adapters", name="o/c", src=str(folders[0])).text == "Adapter o/c registered"
    assert text_of(host, "o/c") == expected
    assert [admin(host, "/adapters/o/c", "DELETE").status_code for _ in range(2)] == [200, 404]
    for name, folder, status in [
        ("base", folders[0], 400),
        ("c", folders[0] / "no", 404),
        ("c", folders[0].parent, 400),
    ]:
        assert admin(host, "/adapters", name=name, src=str(folder)).status_code == status


def test_a_name_with_new_weights_never_meets_the_old_cache(host, folders, tmp_path):
    long = PROMPT * 30
    for source, twin in zip(folders, "ab", strict=False):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
        assert admin(
            host, "/v1/load_lora_adapter", lora_name="c", lora_path=str(tmp_path), load_inplace=True
        ).is_success
        reply = host.openai.completions.create(model="c", prompt=long, temperature=0, max_tokens=6)
        assert reply.usage.prompt_tokens_details.cached_tokens == 0
        assert reply.choices[0].text == text_of(host, twin, long, cache_salt="cold")
    admin(host, "/adapters/c", "DELETE")


def test_unloading_waits_for_open_requests_queued_ones_too(host, folders):
    admin(host, "/adapters", name="c", src=str(folders[2]))
    with ThreadPoolExecutor() as pool:
        work = pool.submit(
            host.openai.completions.create, model="c", prompt=PROMPT, n=600, extra_body={"ignore_eos": True}
        )
        wait_for(lambda: host.load()["open_sequences"])
        assert admin(host, "/adapters/c", "DELETE").is_success
        assert not host.load()["open_sequences"]
        assert work.result().usage.completion_tokens == 600 * 16


def test_a_restarted_shard_gets_the_adapters_again_unless_they_are_gone(host, folders, tmp_path):
    for name, folder in [("kept", folders[2]), ("lost", shutil.copytree(folders[2], tmp_path / "lost"))]:
        admin(host, "/adapters", name=name, src=str(folder))
    expected = [text_of(host, "a"), text_of(host, "kept"), 404]
    shutil.rmtree(tmp_path / "lost")
    host.children("tokenloom_shard")[0].kill()
    wait_for(lambda: "is gone" in host.log and host.http.get("/health").is_success)
    assert [text_of(host, name) for name in ("a", "kept", "lost")] == expected


@pytest.mark.slow
def test_a_bad_adapter_stops_the_start(tiny_chat, folders):
    for entry, words in [
        (f"a={tiny_chat}", "no adapter_config.json"),
        ("a=./none", "not a folder"),
        ("a=.,a=.", "twice"),
    ]:
        assert words in failure(tiny_chat, "--lora-adapters", entry)
