"""The size of a page of the KV cache, and the keys that name pages by their content.

A shard finds pages in its prefix cache by these keys. The router guesses with them which replica has a prompt cached.
"""

from array import array
from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b

from tokenloom_proto.v1 import shard_pb2 as pb

PAGE_SIZE = 32  # tokens; the C kernels have the same constant
KEY_BYTES = 16

Digest = Callable[[bytes], bytes]


def secure_digest(data: bytes) -> bytes:
    """Hashes cryptographically. A prefix cache needs that, since a collision would give one client another's pages."""
    return blake2b(data, digest_size=KEY_BYTES).digest()


def root_key(cache_salt: bytes, adapter: str, variant: bytes = b"") -> bytes:
    """Returns the key that precedes a sequence's first page. Sequences share pages only if they share this.

    `adapter` identifies the adapter's weights. `variant`, of 16 bytes at most, names anything else that changes what
    the same tokens leave in the cache, such as which rotary table is in use.
    """
    fields = pb.Sequence(cache_salt=cache_salt, adapter=adapter).SerializeToString()
    return blake2b(fields, digest_size=KEY_BYTES, person=variant).digest()


def span_digests(embeddings: Iterable[pb.Embeddings], digest: Digest = secure_digest) -> dict[int, bytes]:
    """Hashes a prompt's spans of embeddings, and lists the hashes under the page on which each span starts."""
    by_page: dict[int, bytes] = {}
    for span in embeddings:
        page = span.start // PAGE_SIZE
        by_page[page] = by_page.get(page, b"") + digest(span.SerializeToString())
    return by_page


class PageKeys:
    """The chain of keys for one sequence's full pages, each computed when it is first asked for.

    A page's key covers the root key, and every token and every span of embeddings begun up to the page's end.
    Keys are remembered, so the tokens of a page must not change once its key has been asked for.
    """

    __slots__ = ("_chain", "_digest", "_spans")

    def __init__(self, root: bytes, spans: Mapping[int, bytes], digest: Digest = secure_digest) -> None:
        self._chain = [root]
        self._spans = spans
        self._digest = digest

    def key(self, tokens: "array[int]", index: int) -> bytes:
        """Returns the key of the page at `index`, which `tokens` must fill."""
        chain = self._chain
        for page in range(len(chain) - 1, index + 1):
            start = page * PAGE_SIZE
            content = tokens[start : start + PAGE_SIZE].tobytes() + self._spans.get(page, b"")
            chain.append(self._digest(chain[-1] + content))
        return chain[index + 1]

    def all_keys(self, tokens: "array[int]") -> list[bytes]:
        """Returns the key of each page that `tokens` fill."""
        num_pages = len(tokens) // PAGE_SIZE
        self.key(tokens, num_pages - 1)
        return self._chain[1 : num_pages + 1]
