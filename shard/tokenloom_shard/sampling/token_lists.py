"""A request's lists of tokens, in the form that steps read. Sequences that list the same tokens share one copy."""

from array import array
from hashlib import blake2b
from weakref import WeakValueDictionary

from tokenloom_proto.v1 import shard_pb2 as pb

SAMPLING_LISTS = ("logit_bias", "allowed_token_ids", "bad_words")


class TokenLists:
    """Holds a request's logit bias, allowed tokens, bad words and stop tokens. It never changes once it is made."""

    def __init__(self, request: pb.Sequence, eos_token_ids: list[int]) -> None:
        sampling = request.sampling
        bias = sampling.logit_bias
        self.bias = (array("i", bias), array("f", map(bias.__getitem__, bias))) if bias else None
        self.allowed = array("q", sampling.allowed_token_ids[:])
        # The words' last tokens, by how many tokens come before them, and then by those tokens' bytes.
        self.bad_words: dict[int, dict[bytes, array[int]]] = {}
        for word in sampling.bad_words:
            ids = array("i", word.ids[:])
            last = ids.pop()
            self.bad_words.setdefault(len(ids), {}).setdefault(ids.tobytes(), array("i")).append(last)
        self.stop_reasons = {
            **dict.fromkeys(eos_token_ids, pb.FINISH_REASON_EOS),
            **dict.fromkeys(request.stopping.stop_token_ids[:], pb.FINISH_REASON_STOP_TOKEN),
        }
        self.stop_ids = array("i", self.stop_reasons)
        self.num_entries = len(bias) + len(self.allowed) + len(sampling.bad_words) + len(self.stop_ids)


_in_use: WeakValueDictionary[tuple[bytes, ...], TokenLists] = WeakValueDictionary()


def shared_lists(request: pb.Sequence, eos_token_ids: list[int]) -> TokenLists:
    """Give the request's lists, which another sequence may hold already. `eos_token_ids` are those that end it."""
    sampling = pb.Sampling()
    sampling.CopyFrom(request.sampling)
    sampling.ClearField("seed")  # all that the choices of one request differ in
    parts = (sampling.SerializeToString(deterministic=True), request.stopping.SerializeToString())
    key = (array("I", eos_token_ids).tobytes(), *(blake2b(part).digest() for part in parts))
    lists = _in_use.get(key)
    if lists is None:
        lists = TokenLists(request, eos_token_ids)
        _in_use[key] = lists
    return lists


def without_lists(sampling: pb.Sampling) -> pb.Sampling:
    """Copy what a sequence keeps of its sampling settings. Once parsed, the longest lists take megabytes."""
    kept = {field.name: value for field, value in sampling.ListFields() if field.name not in SAMPLING_LISTS}
    return pb.Sampling(**kept)
