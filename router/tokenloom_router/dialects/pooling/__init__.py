"""The routes of models that embed, classify or score. Those that dialects share are in `shared_paths.py`."""

from tokenloom_router.dialects import openai
from tokenloom_router.dialects.pooling import cohere, sglang, tei, vllm
from tokenloom_router.dialects.sglang import ERRORS as SGLANG_ERRORS
from tokenloom_router.http.endpoint import Endpoint

_OPENAI_STYLE = [
    ("/v1/embeddings /embeddings", vllm.embeddings, vllm.EmbeddingBody, vllm.Items),
    ("/pooling", vllm.pooling, vllm.PoolingBody, vllm.Items),
    ("/score", vllm.score, vllm.ScoreBody, vllm.Items),
    ("/v1/rerank /v2/rerank", vllm.rerank, vllm.RerankBody, vllm.Ranking),
    ("/v1/embed /v2/embed", cohere.embed, cohere.CohereBody, cohere.CohereEmbeddings),
]

ENDPOINTS = [
    *(
        Endpoint("POST", path, handler, openai.ERRORS, body, reply)
        for paths, handler, body, reply in _OPENAI_STYLE
        for path in paths.split()
    ),
    Endpoint("POST", "/embed", tei.embed, tei.ERRORS, tei.EmbedBody, list[list[float]]),
    Endpoint("POST", "/embed_all", tei.embed_all, tei.ERRORS, tei.EmbedBody, list[list[list[float]]]),
    Endpoint("POST", "/predict", tei.predict, tei.ERRORS, tei.PredictBody, tei.Predictions),
    Endpoint("POST", "/similarity", tei.similarity, tei.ERRORS, tei.SimilarityBody, list[float]),
    Endpoint(
        "POST PUT", "/encode", sglang.encode, SGLANG_ERRORS, sglang.EncodeBody, sglang.Encoded | list[sglang.Encoded]
    ),
]
