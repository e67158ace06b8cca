"""What Qwen3-VL, Qwen 3.5 and Gemma 4 ask of the shard, beyond what the router's tests compare end to end."""

import asyncio
import functools
import importlib.util
import json
import shutil

import numpy as np
import pytest

from tests.support import media as m
from tests.support import packers
from tests.support.checks import check_one_pass
from tests.support.engines import answer, engine_for, generate, random_ids, ranks_for_each, sequence
from tests.support.models import edit_json
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.media import processors
from tokenloom_shard.media.worker import MediaWorker
from tokenloom_shard.settings import ShardSettings

IMAGE = m.picture(0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: m.save_multimodal(tmp_path_factory.mktemp("model"), name))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "model")


def worker_for(folder):
    return MediaWorker(folder, ShardSettings(device="cpu", num_threads=1), Device())


def encode(folder, data=None, kind="image"):
    return asyncio.run(worker_for(folder).encode(pb.EncodeRequest(kind=kind, data=data or m.image_file(IMAGE))))


def with_image(prompt, encoded):
    request = sequence(prompt, 6)
    request.embeddings.extend(encoded.embeddings)
    request.embeddings[0].start = prompt.index(encoded.placeholder_id)
    return request


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])  # three axes and deepstack; an image read both ways
def test_one_pass_scores_a_reply_to_an_image_to_the_bit(saved, name):
    encoded = encode(saved(name))
    prompt = [*random_ids(9), *[encoded.placeholder_id] * encoded.num_placeholders, *random_ids(5)]
    check_one_pass(engine_for(saved(name)), [with_image(prompt, encoded)])


def test_a_flipped_bit_in_the_encoder_is_found(saved):
    worker = MediaWorker(saved("qwen3_vl"), ShardSettings(device="cpu", weight_checksums=True), Device())
    asyncio.run(worker.encode(pb.EncodeRequest(kind="image", data=m.image_file(IMAGE))))
    assert not asyncio.run(worker.is_damaged())
    worker._encoder.weights()[0].detach().numpy().reshape(-1).view(np.uint8)[0] ^= 1
    assert asyncio.run(worker.is_damaged())


def test_images_match_transformers_on_two_shards(saved):
    with ranks_for_each(2) as load:
        for name in ("qwen3_vl_moe", "qwen3_5", "gemma4", "gemma4 like E2B"):
            prompt, ids, logprobs = m.Oracle(saved(name)).greedy(["Look: ", "image", "What?"], 6, images=[IMAGE])
            [output] = generate(load(saved(name)), [with_image(prompt, encode(saved(name)))])
            assert [token.id for token in output.tokens] == ids, name
            assert [token.logprob for token in output.tokens] == pytest.approx(logprobs, abs=2e-4), name


def test_embeddings_may_come_without_their_deepstack(saved):
    engine, encoded = engine_for(saved("qwen3_vl")), encode(saved("qwen3_vl"))
    prompt = [*random_ids(5, below=256), *[encoded.placeholder_id] * encoded.num_placeholders, 7]
    given = encoded.embeddings[0].deepstack
    assert (engine.info.num_deepstack_layers, len(given)) == (2, 2 * len(encoded.embeddings[0].values))

    def ask(deepstack):
        request = with_image(prompt, encoded)
        request.embeddings[0].deepstack = deepstack
        return generate(engine, [request])[0]

    whole, plain = ask(given), ask(b"")
    assert plain.cached_tokens == 0
    assert answer(whole) != answer(plain) == answer(ask(bytes(len(given))))
    assert "128 numbers for each row" in ask(given[:-4]).finish.message
    assert "finite" in ask(given[:-4] + np.float32("nan").tobytes()).finish.message


def test_a_usual_image_of_gemma_4_fits_in_a_step_by_default(saved):
    assert engine_for(saved("gemma4")).info.limits.max_batch_prefill_tokens == 280
    assert engine_for(saved("gemma4 like E2B")).info.limits.max_batch_prefill_tokens == 256


def test_an_item_is_scaled_down_to_what_a_prompt_can_carry(saved, monkeypatch):
    monkeypatch.setattr(processors, "MAX_MEDIA_EMBEDDING_BYTES", 20 * 3 * 64 * 4)
    video = m.video_file([m.picture(seed) for seed in range(10)])
    assert 10 < encode(saved("qwen3_vl")).num_placeholders <= 20
    assert 10 < encode(saved("qwen3_vl"), video, "video").num_placeholders <= 20


@pytest.mark.parametrize("cap", [{}, {"cap_pixels_per_frame": True, "max_video_tokens": 6}])
def test_a_video_of_one_frame_counts_as_two(copied, cap):
    folder = copied("qwen3_5")
    edit_json(folder / "video_preprocessor_config.json", **cap)
    theirs = m.without_torchvision(folder, "video_processing_qwen3_vl", "Qwen3VLVideoProcessor")
    num_patches = theirs([[IMAGE, IMAGE]], video_metadata=[None])["video_grid_thw"].prod()
    encoded = encode(folder, m.video_file([IMAGE]), "video")
    assert encoded.num_placeholders == num_patches // 4 == (4 if cap else 48)
    assert encoded.text.startswith("<0.0 seconds><|vision_start|>")


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_a_quantised_language_model_beside_a_tower_that_is_not(saved, copied, name):
    def pack(layer, weight):
        return packers.fp8(weight) if "language_model" in layer else None

    folder = copied(name)
    packers.quantize(folder, {"quant_method": "fp8"}, pack)
    encoded = encode(folder)
    assert encoded == encode(saved(name))
    prompt = [5, *[encoded.placeholder_id] * encoded.num_placeholders, 7]
    assert len(generate(engine_for(folder), [with_image(prompt, encoded)])[0].tokens) == 6


@pytest.mark.parametrize("name", ["gemma4 like E2B", "gemma4_unified"])
def test_the_processor_may_be_described_in_one_file(saved, copied, name):
    folder, video = copied(name), m.video_file([IMAGE] * 5)
    for part, file in {"image_processor": "preprocessor", "video_processor": "video_preprocessor"}.items():
        path = folder / f"{file}_config.json"
        edit_json(folder / "processor_config.json", **{part: json.loads(path.read_text())})
        path.unlink()
    assert encode(folder) == encode(saved(name))
    assert encode(folder, video, "video") == encode(saved(name), video, "video")


def test_what_is_not_served_is_named(saved, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "av" and find_spec(name, *rest))
    info = worker_for(saved("gemma4 like E2B")).info
    assert list(info.modalities) == ["image"]
    assert "video needs `pip install tokenloom[media]`" in info.media_refusal
    assert "the audio encoder of model type 'gemma4' is not supported" in info.media_refusal


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_unified"])
def test_without_its_processor_a_model_serves_text(saved, copied, name):
    folder = copied(name)
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    info = worker_for(folder).info
    assert not info.modalities and "preprocessor_config.json" in info.media_refusal
    ours, expected = (generate(engine_for(each), [sequence(random_ids(20))])[0] for each in (folder, saved(name)))
    assert answer(ours) == answer(expected)
