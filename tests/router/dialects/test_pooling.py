import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import cohere
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from tests.support.models import EMBEDDER, edit_json, save_tiny
from tests.support.server import Server
from tokenloom_launcher.downloads.models import find_model
from tokenloom_router.prompts.pooling_input import tokenize
from tokenloom_router.request import Pooling
from tokenloom_text.tokenizer import Tokenizer

QUERY, DOCUMENTS = "Where is Paris?", ["Tea is served hot.", "Paris is the capital of France.", "A bolt"]
LONG = "word " * 600


def vectors(server, texts, **fields):
    return [item["embedding"] for item in server.post("/v1/embeddings", input=texts, **fields).json()["data"]]


def test_every_dialect_gives_the_same_vectors(embedder):
    expected, post = vectors(embedder, DOCUMENTS), embedder.post
    ids = [post("/tokenize", prompt=text).json()["tokens"] for text in DOCUMENTS]
    reply = embedder.openai.embeddings.create(model=EMBEDDER, input=DOCUMENTS)  # asks for base64
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    with cohere.ClientV2("none", base_url=embedder.url) as new, cohere.Client("none", base_url=embedder.url) as old:
        typed = new.embed(
            model=EMBEDDER, texts=DOCUMENTS, input_type="search_query", embedding_types=["float", "ubinary"]
        )
        plain = old.embed(texts=DOCUMENTS).embeddings
    assert typed.embeddings.ubinary == np.packbits(np.array(expected) > 0, 1).tolist()
    lines = "".join(json.dumps({"inputs": text}) + "\n" for text in DOCUMENTS)
    answers = embedder.http.post("/invocations", content=lines, headers={"content-type": "application/jsonlines"})
    results = [
        [item.embedding for item in reply.data],
        vectors(embedder, ids),
        typed.embeddings.float_,
        plain,
        InferenceClient(embedder.url).feature_extraction(DOCUMENTS).tolist(),
        [json.loads(line)[0] for line in answers.text.splitlines()],
        [item["data"] for item in post("/pooling", input=DOCUMENTS).json()["data"]],
        [item["embedding"] for item in post("/invocations", input=DOCUMENTS).json()["data"]],
        *(post(path, inputs=DOCUMENTS).json() for path in ("/embed", "/", "/invocations")),
        *([item["embedding"] for item in post(path, text=DOCUMENTS).json()] for path in ("/encode", "/invocations")),
    ]
    assert results == [expected] * len(results)
    assert post("/encode", input_ids=ids[0], rid="x").json()["meta_info"]["id"] == "x"
    assert embedder.http.get("/health_generate").status_code == 200


def test_dimensions_scaling_and_binary_formats(embedder):
    raw = np.array(vectors(embedder, "Hi", use_activation=False)[0], np.float32)
    assert np.linalg.norm(raw) > 2 and vectors(embedder, "Hi", normalize=False) == [raw.tolist()]
    assert vectors(embedder, "Hi", dimensions=8)[0] == pytest.approx(raw[:8] / np.linalg.norm(raw[:8]), abs=1e-6)
    packed = vectors(embedder, "Hi", normalize=False, encoding_format="base64", embed_dtype="bfloat16")[0]
    assert base64.b64decode(packed) == torch.tensor(raw).bfloat16().view(torch.uint8).numpy().tobytes()
    reply = embedder.post(
        "/pooling",
        input=["Hi", "Hi you"],
        task="token_embed",
        normalize=False,
        encoding_format="bytes",
        endianness="big",
    )
    first = json.loads(reply.headers["metadata"])["data"][0]
    tokens = np.frombuffer(reply.content[first["start"] : first["end"]], ">f4").reshape(first["shape"])
    assert tokens.mean(0) == pytest.approx(raw, abs=1e-6)
    assert embedder.post("/embed_all", inputs="Hi").json() == [tokens.tolist()]


def test_2048_inputs_among_other_requests_each_give_what_they_give_alone(embedder):
    texts = [f"text {i} " + "more " * (i % 9) for i in range(2048)]
    with ThreadPoolExecutor(4) as pool:
        whole = pool.submit(vectors, embedder, texts)
        mixed = list(pool.map(lambda text: vectors(embedder, text)[0], texts[::100]))
    assert len(whole.result()) == 2048
    assert whole.result()[::100] == mixed == [vectors(embedder, text)[0] for text in texts[::100]]
    embedder.wait_until_idle()


def test_a_client_that_leaves_stops_the_work(embedder):
    before = embedder.load()["computed_tokens"]
    with embedder.raw_post("/v1/embeddings", input=[[2000] * 250] * 1000):
        while embedder.load()["computed_tokens"] == before:
            pass
    embedder.wait_until_idle()
    assert embedder.load()["computed_tokens"] - before < 100_000


def test_a_long_input_names_the_limit_unless_it_may_be_cut(embedder):
    error = embedder.post("/v1/embeddings", input=["Hi", LONG]).json()["error"]
    assert (error["code"], error["param"]) == (400, "input.1") and "256" in error["message"]
    assert embedder.post("/embed", inputs=LONG).status_code == 413
    assert embedder.post("/embed", inputs=LONG, truncate=True).json() == vectors(embedder, "word " * 254)
    assert vectors(embedder, "a b c", truncate_prompt_tokens=4) == vectors(embedder, "a b")
    assert vectors(embedder, "a b c", truncate_prompt_tokens=4, truncation_side="left") == vectors(embedder, "b c")
    assert embedder.post("/v1/embed", texts=[LONG], max_tokens=999).json()["embeddings"] == vectors(
        embedder, "word " * 254
    )
    assert embedder.post("/v2/rerank", query="a", documents=[LONG], max_tokens_per_doc=4096).status_code == 200
    inputs, parameters = {"source_sentence": "a", "sentences": [LONG]}, {"truncation_direction": "Left"}
    assert embedder.post("/similarity", inputs=inputs, truncate=True, parameters=parameters).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "`input` must not be empty"),
        ("/v1/embeddings", {"input": [[]]}, "must not be empty"),
        ("/v1/embeddings", {"input": [99999]}, "token id 99999"),
        (
            "/embed",
            {"inputs": [[5], [99999]]},
            "`inputs.1` has token id 99999; the model's ids are 0 to 30521. LangChain",
        ),
        ("/v1/embeddings", {"input": LONG}, "`truncate_prompt_tokens` to -1, or start the server with --auto-truncate"),
        ("/rerank", {"query": "a", "texts": [LONG]}, "`truncate` to true, or start the server with --auto-truncate"),
        ("/v1/embeddings", {"input": "a", "custom_labels": {"team": "x" * 257}}, "custom_labels.team"),
        ("/v2/embed", {"texts": [LONG]}, "--auto-truncate"),
        ("/encode", {"text": LONG}, "to have it cut, start the server with --auto-truncate"),
        ("/embed", {"inputs": " " * 250_001}, "250000 characters; to have it cut"),
        ("/v1/embeddings", {"input": ["a"] * 5000}, "4096"),
        ("/v1/embeddings", {"input": ["a"] * 513, "encoding_format": "bytes"}, "bytes_only"),
        ("/rerank", {"query": "a", "documents": [{"text": "a"}] * 40_000}, "32768 items"),
        ("/rerank", {"query": "a", "texts": ["b"], "top_n": 1}, "`top_n`"),
        ("/encode", {"text": "a", "normalize": False}, "`normalize`"),
        ("/v2/embed", {"inputs": [{}]}, "`inputs`"),
        ("/classify", {"text": "a"}, "It serves /v1/embeddings"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "`dimensions`"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "at most 256"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "`prompt_name`"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, "does not exist"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "no chat template"),
        ("/pooling", {"input": "a", "dimensions": 8}, "`dimensions`"),
        ("/pooling", {"input": "a", "task": "classify"}, "embed, token_embed"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "`text_2`"),
        ("/score", {"text_1": "a", "documents": ["c"]}, "one pair of keys"),
        ("/rerank", {"query": "a", "documents": []}, "`documents`"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "`rank_fields`"),
        ("/classify", {"input": "a"}, "It serves /v1/embeddings"),
        ("/generate", {"inputs": "a"}, "It serves /v1/embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "It serves /v1/embeddings"),
        ("/invocations", {"prompt": "a"}, "rerank"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(embedder, path, body, words):
    reply = embedder.post(path, **body)
    assert 400 <= reply.status_code < 500 and words in reply.text


def test_langchain_as_the_manual_sets_it_up(embedder):
    client = OpenAIEmbeddings(
        base_url=f"{embedder.url}/v1", api_key="none", model=EMBEDDER, check_embedding_ctx_length=False
    )
    assert client.embed_documents(DOCUMENTS) == vectors(embedder, DOCUMENTS)


def test_a_huge_text_is_read_only_at_the_end_that_is_kept(embedder):
    text = "tea" + " " * 250_000 + "bolt"
    assert vectors(embedder, text, truncate_prompt_tokens=-1) == vectors(embedder, "tea")
    assert vectors(embedder, text, truncate_prompt_tokens=-1, truncation_side="left") == vectors(embedder, "bolt")


def test_a_query_is_tokenized_once_for_all_its_documents():
    tokenizer = Tokenizer(find_model(EMBEDDER, None))
    shared = Pooling()
    documents = [f"{index} " * 40 for index in range(20)]
    alone = [tokenize(LONG, Pooling(second_text=one), tokenizer, True, 16, "right") for one in documents]
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        together = [tokenize(LONG, replace(shared, second_text=one), tokenizer, True, 16, "right") for one in documents]
    assert together == alone
    assert sum(call.args[0].startswith("word") for call in encode.call_args_list) == 2  # to cut it, and to compare it


def test_a_query_times_its_documents_is_bounded(tmp_path):
    folder = tiny_bert(tmp_path, "Sequence", "a", max_position_embeddings=8192)
    edit_json(folder / "tokenizer_config.json", model_max_length=8192)
    with Server(folder) as server:
        reply = server.post("/rerank", query="a " * 5000, documents=["b"] * 4000)
        assert "`documents` times the query's tokens makes 20000000; the limit is 16777216" in reply.text
        assert len(server.post("/rerank", query="a", documents=["b"] * 2100).json()["results"]) == 2100


def test_a_model_that_generates_says_so(server):
    for path, body in [("/v1/embeddings", {"input": "a"}), ("/embed", {"inputs": "a"}), ("/encode", {"text": "a"})]:
        assert "It serves /generate" in server.post(path, **body).text
    assert "It serves /generate" in server.post("/v1/score", text_1="a", text_2="b").text


def test_an_embedder_scores_by_cosine(embedder):
    query, *documents = np.array(vectors(embedder, [QUERY, *DOCUMENTS]))
    scores = [item["score"] for item in embedder.post("/v1/score", queries=QUERY, items=DOCUMENTS).json()["data"]]
    assert scores == pytest.approx(documents @ query, abs=1e-6)
    assert InferenceClient(embedder.url).sentence_similarity(QUERY, DOCUMENTS) == scores
    assert len(embedder.post("/rerank", query="a", documents=[""] * 4096).json()["results"]) == 4096


def test_every_dialect_ranks_alike(cross_encoder):
    post = cross_encoder.post
    scores = [item["score"] for item in post("/invocations", text_1=QUERY, text_2=DOCUMENTS).json()["data"]]
    expected = sorted(enumerate(scores), key=lambda pair: -pair[1])[:2]
    assert expected[0][0] == 1
    with (
        cohere.ClientV2("none", base_url=cross_encoder.url) as new,
        cohere.Client("none", base_url=cross_encoder.url) as old,
    ):
        first = new.rerank(model="tgi", query=QUERY, documents=DOCUMENTS, top_n=2)
        second = old.rerank(query=QUERY, documents=[{"text": d} for d in DOCUMENTS], top_n=2, return_documents=True)
    assert second.results[0].document.text == DOCUMENTS[1]
    for reply in (first, second):
        assert [(one.index, one.relevance_score) for one in reply.results] == expected
    for path in ("/rerank", "/invocations"):
        assert [
            (r["index"], r["score"]) for r in post(path, query=QUERY, texts=DOCUMENTS, raw_scores=True).json()[:2]
        ] == expected
    best = post("/rerank", query=QUERY, texts=DOCUMENTS, return_text=True).json()[0]
    assert best == {"index": 1, "text": DOCUMENTS[1], "score": pytest.approx(1 / (1 + np.exp(-scores[1])))}
    assert post("/predict", inputs=[QUERY, DOCUMENTS[1]]).json()[0]["score"] == best["score"]
    assert post("/", inputs={"text": QUERY, "text_pair": DOCUMENTS[1]}).json()[0]["score"] == best["score"]
    cut = post("/score", text_1=QUERY, text_2=LONG, max_tokens_per_doc=2).json()["data"]
    assert cut == post("/score", text_1=QUERY, text_2="word word").json()["data"]


def tiny_bert(folder, head, labels, **changes):
    changes |= {"vocab_size": 30522, "id2label": dict(enumerate(labels))}
    return save_tiny(folder, "bert", find_model(EMBEDDER, None), head=f"For{head}Classification", **changes)


def test_a_classifier(tmp_path):
    expected = transformers.pipeline("text-classification", str(tiny_bert(tmp_path, "Sequence", "abc")), top_k=None)(
        DOCUMENTS
    )
    with Server(tmp_path) as server:
        assert "/classify" in server.log
        for path in ("/predict", "/invocations"):
            ours = server.post(path, inputs=[[text] for text in DOCUMENTS]).json()
            assert ours == [[pytest.approx(one, abs=1e-4) for one in row] for row in expected]
        first = server.post("/invocations", input=DOCUMENTS).json()["data"][0]
        assert (first["label"], max(first["probs"])) == (ours[0][0]["label"], ours[0][0]["score"])
        logits = server.post("/classify", text=DOCUMENTS[0]).json()["embedding"]
        assert torch.tensor(logits).softmax(0).tolist() == pytest.approx(first["probs"])
        assert "cannot score" in server.post("/rerank", query="a", documents=["b"]).text


def test_entities_match_the_pipeline(tmp_path):
    pipeline = transformers.pipeline(
        "token-classification", str(tiny_bert(tmp_path, "Token", ["O", "B-X", "I-X", "I-Y"]))
    )
    text = "the old man stood by the window and she watched it all day in the rain"
    with Server(tmp_path) as server:
        for strategy in ("none", "simple"):
            ours = server.post("/invocations", inputs=text, parameters={"aggregation_strategy": strategy}).json()
            assert ours and ours == [
                pytest.approx(one, abs=1e-4) for one in pipeline(text, aggregation_strategy=strategy)
            ]
        assert np.shape(server.post("/pooling", input="a b").json()["data"][0]["data"]) == (4, 4)


def test_prompts_and_messages(tmp_path):
    folder = shutil.copytree(find_model(EMBEDDER, None), tmp_path / "model")
    prompts = {"query": "query: ", "passage": "some passage: "}
    edit_json(folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="passage")
    edit_json(folder / "1_Pooling/config.json", include_prompt=False)
    model = SentenceTransformer(str(folder))
    query, documents = model.encode(QUERY, prompt_name="query"), model.encode(DOCUMENTS)
    with Server(folder, "--chat-template", "{{ messages[0].content }}{{ '!' if add_generation_prompt }}") as server:
        assert vectors(server, DOCUMENTS) == pytest.approx(documents, abs=1e-4)
        assert server.post("/embed", inputs=QUERY, prompt_name="query").json()[0] == pytest.approx(query, abs=1e-4)
        best = server.post("/rerank", query=QUERY, documents=DOCUMENTS).json()["results"][0]
        assert best["relevance_score"] == pytest.approx(documents[1] @ query, abs=1e-4)
        cut = server.post("/score", text_1="a", text_2="green tea leaves", max_tokens_per_doc=2).json()["data"]
        assert cut == server.post("/score", text_1="a", text_2="green tea").json()["data"]
        assert vectors(server, LONG + "b c", truncate_prompt_tokens=7, truncation_side="left") == vectors(server, "b c")
        chat = vectors(server, None, messages=[{"role": "user", "content": QUERY}])
        assert chat == vectors(server, QUERY, add_special_tokens=False)
