"""The fields with which a body of any dialect says where it is to run, as SGLang spells them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from tokenloom_proto.errors import InvalidRequest, Unavailable
from tokenloom_proto.rules import PREFILL_PORT
from tokenloom_router.dialects.common.body import Body, Count, Many, Name, share_of
from tokenloom_router.request import ReplicaHint, Request
from tokenloom_router.serving.served_model import ServedModel

Port = Annotated[int, Field(gt=0, le=65535)]
Room = Annotated[int, Field(ge=0, lt=2**64)]


class RoutingBody(Body):
    data_parallel_rank: Count | None = None
    routed_dp_rank: Count | None = None
    bootstrap_host: Name | Many[Name] = ""
    bootstrap_port: Port | Many[Port | None] = PREFILL_PORT
    bootstrap_room: Room | Many[Room] | None = None
    bootstrap_pair_key: Name | Many[Name | None] = ""


def routed(requests: Sequence[Request], data: Mapping[str, Any], session: str, model: ServedModel) -> Sequence[Request]:
    given = {name: data[name] for name in data.keys() & RoutingBody.model_fields.keys()}
    if not given and not session:
        return requests
    body, roles = (
        RoutingBody.parse(given),
        {replica.role or "both" for replica in model.replicas() if replica.is_serving},
    )
    field = "data_parallel_rank" if body.routed_dp_rank is None else "routed_dp_rank"
    rank, is_paired = getattr(body, field), body.bootstrap_room is not None
    if body.data_parallel_rank not in (None, rank):
        raise InvalidRequest("names another replica than `data_parallel_rank`", field)
    if is_paired and roles and roles not in ({"prefill"}, {"decode"}):
        raise InvalidRequest("needs a server with --role prefill or --role decode", "bootstrap_room")
    if not is_paired and (body.bootstrap_host or body.bootstrap_pair_key):
        raise InvalidRequest("is required with the other bootstrap fields", "bootstrap_room")
    is_decode, address = is_paired and roles == {"decode"}, ""
    if not is_decode and (rank is not None or is_paired):  # to a decode server, the rank is the prefill server's
        address = _address(model, rank or 0, field)

    def pick(name: str, index: int) -> Any:
        return share_of(name, getattr(body, name), index, len(requests))

    def hint(index: int) -> ReplicaHint:
        if body.bootstrap_room is None:
            return ReplicaHint(address, session)
        room = pick("bootstrap_room", index) + index * isinstance(body.bootstrap_room, int)
        host, key = pick("bootstrap_host", index), pick("bootstrap_pair_key", index)
        if is_decode and not host:
            raise InvalidRequest("is required by a decode server", "bootstrap_host")
        port = (pick("bootstrap_port", index) or PREFILL_PORT) + (rank or 0)
        source = f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
        return ReplicaHint(address, session, f"{room} {key or ''}", source if is_decode else "")

    names = {"transfer.source": "bootstrap_host", "transfer.room": "bootstrap_pair_key", "transfer": "bootstrap_room"}
    return [replace(one, hint=hint(i), names={**one.names, **names}) for i, one in enumerate(requests)]


def _address(model: ServedModel, rank: int, field: str) -> str:
    """Beside other groups, prefill groups are not counted."""
    replicas = [replica for replica in model.replicas() if replica.role != "prefill"] or model.replicas()
    if replicas and rank >= len(replicas):
        raise InvalidRequest(f"must be below {len(replicas)}, the number of replicas", field)
    if not replicas or not replicas[rank].is_serving:
        raise Unavailable(f"Replica {rank} is starting or has failed")
    return replicas[rank].address
