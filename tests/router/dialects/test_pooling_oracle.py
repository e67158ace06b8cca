"""Real models over HTTP, against their own libraries. ALL_MODELS=1 adds those that CI leaves out."""

import os

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.models import CROSS_ENCODER, EMBEDDER
from tests.support.server import Server

SENTENCE = "The loom stood by the window, and Ada Lovelace watched it weave. "
TEXTS = [
    "Hi",
    "",
    "  Spaces around,\tand [SEP] or <pad> inside \n",
    "Ünïcödé 很好 🦜 naïve CAFÉ",
    SENTENCE * 13,
    SENTENCE * 45,
    " " * 30_000 + "late",
]
rarely = pytest.mark.skipif(not os.environ.get("ALL_MODELS"), reason="set ALL_MODELS=1")


def close(ours, theirs):
    error = np.abs(np.array(ours) - np.array(theirs)).max()
    print(f"largest difference: {error:.1e}")
    assert error < 1e-4


def check_embedder(server, model_id):
    reply = server.post("/v1/embeddings", input=TEXTS, truncate_prompt_tokens=-1).json()
    close([item["embedding"] for item in reply["data"]], SentenceTransformer(model_id).encode(TEXTS))


def test_an_embedder(embedder):
    check_embedder(embedder, EMBEDDER)


@rarely
@pytest.mark.parametrize(
    "model_id",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_more_embedders(model_id):
    with Server(model_id) as server:
        check_embedder(server, model_id)


def test_a_cross_encoder_cuts_pairs_as_its_library_does(cross_encoder):
    pairs = [(query, text) for query in ("Who watched the loom?", SENTENCE * 20, SENTENCE * 50) for text in TEXTS]
    pairs.append(("what is tea " * 1000, "green leaf drink " * 2000))
    queries, texts = zip(*pairs, strict=True)
    reply = cross_encoder.post("/score", text_1=queries, text_2=texts, truncate_prompt_tokens=-1).json()
    close([item["score"] for item in reply["data"]], CrossEncoder(CROSS_ENCODER).predict(pairs))


@rarely
@pytest.mark.parametrize(
    ("model_id", "head"),
    [("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "Sequence"), ("dslim/bert-base-NER", "Token")],
)
@torch.inference_mode()
def test_classifiers(model_id, head):
    model = getattr(transformers, f"AutoModelFor{head}Classification").from_pretrained(model_id)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    logits = torch.cat(
        [
            model(**tokenizer(text, truncation=True, return_tensors="pt")).logits.view(-1, model.num_labels)
            for text in TEXTS
        ]
    )
    with Server(model_id, "--auto-truncate") as server:
        for is_active, expected in [(False, logits), (True, logits.softmax(1))]:
            data = server.post("/pooling", input=TEXTS, use_activation=is_active).json()["data"]
            close(np.vstack([item["data"] for item in data]), expected.numpy())
