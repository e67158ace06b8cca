"""Python runs this at start-up in every process that has a `Corruptor`'s variables."""

import sys

if "tokenloom_shard.main" in sys.orig_argv:
    from tests.support.corruption.agent import start

    start()
