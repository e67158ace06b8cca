"""The fields with which a body of any dialect says where it is to run, as SGLang spells them.

A data-parallel rank picks a replica. The bootstrap fields come from an outside load balancer, which sends one request
both to a prefill server and to a decode server. The decode server then fetches the prompt's pages from the other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from tokenloom_proto.errors import InvalidRequest, Unavailable
from tokenloom_proto.rules import PREFILL_PORT
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import Count, Many, Name, share_of
from tokenloom_router.request import ReplicaHint, Request
from tokenloom_router.serving.served_model import ServedModel

NAMES = {"transfer.source": "bootstrap_host", "transfer.room": "bootstrap_pair_key", "transfer": "bootstrap_room"}

Port = Annotated[int, Field(gt=0, le=65535)]
Room = Annotated[int, Field(ge=0, lt=2**64)]


class RoutingBody(Body):
    data_parallel_rank: Count | None = None
    routed_dp_rank: Count | None = None
    bootstrap_host: Name | Many[Name] = ""
    bootstrap_port: Port | Many[Port | None] = PREFILL_PORT
    bootstrap_room: Room | Many[Room] | None = None
    bootstrap_pair_key: Name | Many[Name | None] = ""

    @property
    def replica_index(self) -> int | None:
        return self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank


def with_replica_hints(
    requests: Sequence[Request], data: Mapping[str, Any], session: str, model: ServedModel
) -> Sequence[Request]:
    """Returns the requests, each with the hint that the body's `data` and its session give it."""
    given = {name: data[name] for name in data.keys() & RoutingBody.model_fields.keys()}
    if not given and not session:
        return requests
    body = RoutingBody.parse(given)
    roles = {replica.role or "both" for replica in model.replicas() if replica.is_serving}
    _check(body, roles)

    is_paired = body.bootstrap_room is not None
    is_decode_server = is_paired and roles == {"decode"}  # to it, the index is that of the prefill server's replica
    is_pinned = not is_decode_server and (is_paired or body.replica_index is not None)
    common = ReplicaHint(replica=_replica_address(body, model) if is_pinned else "", session=session)

    def hint(index: int) -> ReplicaHint:
        if not is_paired:
            return common
        room, source = _room_and_source(body, index, len(requests), is_decode_server)
        return replace(common, room=room, source=source)

    return [replace(one, hint=hint(index), names={**one.names, **NAMES}) for index, one in enumerate(requests)]


def _check(body: RoutingBody, roles: set[str]) -> None:
    if body.data_parallel_rank not in (None, body.replica_index):
        raise InvalidRequest("names another replica than `data_parallel_rank`", "routed_dp_rank")
    if body.bootstrap_room is None:
        if body.bootstrap_host or body.bootstrap_pair_key:
            raise InvalidRequest("is required with the other bootstrap fields", "bootstrap_room")
    elif roles and roles not in ({"prefill"}, {"decode"}):
        raise InvalidRequest("needs a server with --role prefill or --role decode", "bootstrap_room")


def _replica_address(body: RoutingBody, model: ServedModel) -> str:
    """Prefill replicas are not counted, unless there are no others."""
    index = body.replica_index or 0
    replicas = [replica for replica in model.replicas() if replica.role != "prefill"] or model.replicas()
    if replicas and index >= len(replicas):
        field = "data_parallel_rank" if body.routed_dp_rank is None else "routed_dp_rank"
        raise InvalidRequest(f"must be below {len(replicas)}, the number of replicas", field)
    if not replicas or not replicas[index].is_serving:
        raise Unavailable(f"Replica {index} is starting or has failed")
    return replicas[index].address


def _room_and_source(body: RoutingBody, index: int, batch_size: int, is_decode_server: bool) -> tuple[str, str]:
    """Returns the name under which one prompt's pages are kept, and for a decode server the address that has them."""

    def share(field: str) -> Any:
        return share_of(field, getattr(body, field), index, batch_size)

    room = share("bootstrap_room")
    if isinstance(body.bootstrap_room, int):  # a batch's rooms count up from it
        room += index
    host = share("bootstrap_host")
    room_name = f"{room} {share('bootstrap_pair_key') or ''}"
    if is_decode_server and not host:
        raise InvalidRequest("is required by a decode server", "bootstrap_host")
    port = (share("bootstrap_port") or PREFILL_PORT) + (body.replica_index or 0)
    if ":" in host:  # an IPv6 address
        host = f"[{host.strip('[]')}]"
    return room_name, f"{host}:{port}" if is_decode_server else ""
