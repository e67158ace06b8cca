"""What a submission costs its key at the start."""

from collections.abc import Sequence

from tokenloom_proto import rules
from tokenloom_proto.key_limits import Account, Meter
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.request import ValidRequest


def admit(account: Account, valid_requests: Sequence[ValidRequest], limits: pb.Limits) -> Meter | None:
    """Pays for the start of a submission, or refuses it. A prompt counts once, however many samples it has."""
    if account.key.tokens_per_minute is None:
        return None
    num_prompt_tokens = 0
    max_new_tokens = []  # by choice
    for valid in valid_requests:
        num_prompt_tokens += len(valid.sequence.prompt_ids)
        most = 0 if valid.request.pooling else rules.max_new_tokens(valid.sequence, limits)
        max_new_tokens += [most] * valid.request.n
    return account.admit(num_prompt_tokens, max_new_tokens)
