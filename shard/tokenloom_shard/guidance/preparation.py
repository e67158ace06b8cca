"""Compiles a sequence's grammar, and starts its logit processor and its thinking budget, off the step loop."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tokenloom_proto import rules
from tokenloom_proto.rotation import RotatingWorker
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.grammars import Grammars
from tokenloom_shard.guidance.guide import Guide
from tokenloom_shard.guidance.processors import Processors
from tokenloom_shard.guidance.thinking import ThinkingBudgets

WORKERS = 4
STACK_BYTES = 256 * 2**20  # llguidance recurses along a grammar's references; what is not used takes no memory


class GuideFactory:
    """Owns the compiled grammars, the installed logit processors and the threads that make guides of them."""

    def __init__(self, folder: Path, info: pb.InfoResponse) -> None:
        self.grammars = Grammars(folder, info.vocab_size, info.eos_token_ids)
        self.processors = Processors()
        self._budgets = ThinkingBudgets(folder, info.vocab_size)
        self._info = info
        self._workers = ThreadPoolExecutor(WORKERS)
        self._direct_worker = RotatingWorker()  # so that a router's grammars never wait for a direct caller's
        self._lock = threading.Lock()

    def prepare(self, asked: pb.Sequence | pb.PrepareRequest, owner: str = "", client: str = "") -> Future[Guide]:
        """Start to make a guide. Any thread may call this. The future fails with `InvalidRequest`, if at all.

        `owner` and `client` are those of a direct caller's share. A sequence brings its own.
        """
        if isinstance(asked, pb.Sequence):
            owner = asked.share.owner
            client = asked.share.client
        with self._lock:
            usual_stack_bytes = threading.stack_size(STACK_BYTES)  # for a worker that starts now
            try:
                if client:
                    return self._direct_worker.submit((owner, client), partial(self._prepare, asked))
                return self._workers.submit(self._prepare, asked)
            finally:
                threading.stack_size(usual_stack_bytes)

    def _prepare(self, asked: pb.Sequence | pb.PrepareRequest) -> Guide:
        rules.check_preparable(asked, self._info)
        generated = asked.generated_ids if isinstance(asked, pb.Sequence) else []
        guide = Guide(
            self.grammars.start(asked.grammar, generated) if asked.HasField("grammar") else None,
            self.processors.start(asked.processor) if asked.HasField("processor") else None,
        )
        if isinstance(asked, pb.Sequence) and asked.HasField("thinking_budget"):
            guide.budget = self._budgets.start(asked.thinking_budget, generated)
        return guide
