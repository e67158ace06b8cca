"""The chain of page keys, which the load balancer shares with the shard's prefix cache."""

from array import array

import pytest

from tokenloom_proto.pages import PAGE_SIZE, PageKeys, root_key, span_digests
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.ticket import Ticket

IDS = list(range(3 * PAGE_SIZE + 5))


def shard_keys(sequence):
    chain = PageKeys(root_key(sequence.cache_salt, sequence.adapter), span_digests(sequence.embeddings))
    return [chain.key(array("i", sequence.prompt_ids), index) for index in range(3)]


def router_keys(sequence):
    return Ticket(sequence, print).page_keys()


def spans(*values):
    return [pb.Embeddings(start=PAGE_SIZE + offset, values=one) for offset, one in enumerate(values)]


@pytest.mark.parametrize("keys", [shard_keys, router_keys])
@pytest.mark.parametrize(
    ("change", "num_shared"),
    [
        ({"prompt_ids": [*IDS[:-1], 0]}, 3),
        ({"prompt_ids": [*IDS[: 2 * PAGE_SIZE], 0, *IDS[2 * PAGE_SIZE + 1 :]]}, 2),
        ({"embeddings": spans(b"other", b"second")}, 1),
        ({"embeddings": spans(b"first", b"other")}, 1),
        ({"cache_salt": b"salt"}, 0),
        ({"adapter": "a"}, 0),
    ],
)
def test_a_key_covers_all_that_precedes_the_end_of_its_page(keys, change, num_shared):
    fields = {"prompt_ids": IDS, "embeddings": spans(b"first", b"second")}
    pairs = zip(keys(pb.Sequence(**fields)), keys(pb.Sequence(**fields | change)), strict=True)
    assert [ours == theirs for ours, theirs in pairs] == [index < num_shared for index in range(3)]
