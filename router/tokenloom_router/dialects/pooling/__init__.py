"""The routes of models that embed, classify or score. Those that several APIs claim are in `shared_paths.py`.

There is a module for each API: `openai.py` (embeddings, with vLLM's pooling and classification), `vllm.py` (scoring and
reranking), `tei.py`, `cohere.py` and `sglang.py`. Each turns its body into a `PoolingJob`, which `job.py` runs.
"""

from tokenloom_router.dialects.openai.errors import ERRORS as OPENAI_ERRORS
from tokenloom_router.dialects.pooling import cohere, openai, sglang, tei, vllm
from tokenloom_router.dialects.sglang.errors import ERRORS as SGLANG_ERRORS
from tokenloom_router.http.endpoint import Endpoint

ENDPOINTS = [
    Endpoint("POST", "/v1/embeddings", openai.embeddings, OPENAI_ERRORS, openai.EmbeddingBody, openai.Items),
    Endpoint("POST", "/embeddings", openai.embeddings, OPENAI_ERRORS, openai.EmbeddingBody, openai.Items),
    Endpoint("POST", "/pooling", openai.pooling, OPENAI_ERRORS, openai.PoolingBody, openai.Items),
    Endpoint("POST", "/score", vllm.score, OPENAI_ERRORS, vllm.ScoreBody, openai.Items),
    Endpoint("POST", "/v1/rerank", vllm.rerank, OPENAI_ERRORS, vllm.RerankBody, vllm.Ranking),
    Endpoint("POST", "/v2/rerank", vllm.rerank, OPENAI_ERRORS, vllm.RerankBody, vllm.Ranking),
    Endpoint("POST", "/v1/embed", cohere.embed, OPENAI_ERRORS, cohere.CohereBody, cohere.CohereEmbeddings),
    Endpoint("POST", "/v2/embed", cohere.embed, OPENAI_ERRORS, cohere.CohereBody, cohere.CohereEmbeddings),
    Endpoint("POST", "/embed", tei.embed, tei.ERRORS, tei.EmbedBody, list[list[float]]),
    Endpoint("POST", "/embed_all", tei.embed_all, tei.ERRORS, tei.EmbedBody, list[list[list[float]]]),
    Endpoint("POST", "/predict", tei.predict, tei.ERRORS, tei.PredictBody, tei.Predictions),
    Endpoint("POST", "/similarity", tei.similarity, tei.ERRORS, tei.SimilarityBody, list[float]),
    Endpoint("POST PUT", "/encode", sglang.encode, SGLANG_ERRORS, sglang.EncodeBody, sglang.EncodeReply),
]
