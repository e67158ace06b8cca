"""The names under which the prefix cache knows a sequence's pages."""

from tokenloom_proto.pages import PageKeys, root_key, span_digests
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.transcript import Transcript


class PrefixKeys:
    """Gives the key of each full page of a transcript, by the page's number.

    A key covers all that decides the page's contents, and who may share them: the cache salt, the adapter's weights,
    and every token and span of embeddings begun up to the page's end.
    """

    def __init__(self, transcript: Transcript, request: pb.Sequence, adapter_fingerprint: str = "") -> None:
        self.transcript = transcript
        self.bypass_cache = request.bypass_cache  # no page is to be found or published under these keys
        spans = span_digests(request.embeddings)
        self.scope = root_key(request.cache_salt, adapter_fingerprint, b"short")  # names the salt and the adapter alone
        self._short = PageKeys(self.scope, spans)
        # With LongRoPE, the same tokens leave other keys and values in the cache once their sequence is long.
        self._long = PageKeys(root_key(request.cache_salt, adapter_fingerprint, b"long"), spans)

    def __getitem__(self, page: int) -> bytes:
        return self._chain().key(self.transcript.tokens, page)

    def of_full_pages(self) -> list[bytes]:
        return self._chain().all_keys(self.transcript.tokens)

    def _chain(self) -> PageKeys:
        return self._long if self.transcript.is_long else self._short
