"""What a model can be asked to do, and on which routes."""

from typing import Literal

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb

Ability = Literal["generate", "embed", "classify", "score", "pool"]

_ROUTES: dict[Ability, str] = {
    "generate": "/generate, /generate_stream, /v1/chat/completions, /v1/completions",
    "embed": "/v1/embeddings, /embed, /v2/embed, /encode",
    "classify": "/classify, /predict",
    "score": "/score, /v1/score, /rerank, /v1/rerank, /v2/rerank",
    "pool": "/pooling",
}


def abilities(info: pb.InfoResponse) -> list[Ability]:
    main = info.tasks[0]
    can: dict[Ability, bool] = {
        "generate": main == pb.TASK_GENERATE,
        "embed": main == pb.TASK_EMBED,
        "classify": main == pb.TASK_CLASSIFY,
        "score": main == pb.TASK_EMBED or (main == pb.TASK_CLASSIFY and info.pooled_size == 1),
        "pool": main != pb.TASK_GENERATE,
    }
    return [ability for ability, is_able in can.items() if is_able]


def require(info: pb.InfoResponse, ability: Ability) -> None:
    if ability not in (ours := abilities(info)):
        routes = ", ".join(_ROUTES[one] for one in ours)
        raise InvalidRequest(f"This model cannot {ability}. It serves {routes} and /invocations")


def task_name(task: pb.Task) -> str:
    return pb.Task.Name(task).removeprefix("TASK_").lower()
