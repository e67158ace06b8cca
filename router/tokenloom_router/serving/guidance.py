"""Finds a bad grammar or logit processor before its request is queued."""

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.request import ValidRequest


async def compile_guidance(valid_requests: list[ValidRequest], fleet: Fleet) -> None:
    """Has a shard try each different grammar and logit processor once."""
    one_for_each_shared = {id(valid.shared): valid for valid in valid_requests}
    compiled = set()
    for valid in one_for_each_shared.values():
        fields = valid.shared.fields
        if not rules.needs_preparing(fields):
            continue
        key = (fields.grammar.SerializeToString(), fields.processor.SerializeToString())
        if key in compiled:
            continue
        compiled.add(key)
        grammar = fields.grammar if fields.HasField("grammar") else None
        processor = fields.processor if fields.HasField("processor") else None
        try:
            await fleet.ask_one("Prepare", pb.PrepareRequest(grammar=grammar, processor=processor), key)
        except InvalidRequest as error:
            raise error.renamed(valid.request.names) from None
