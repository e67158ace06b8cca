"""Runs the stream parsers' property tests on random inputs.

usage: python -m benchmarks.fuzz [--seconds 600]
"""

import argparse
import time
from collections import Counter

from hypothesis import settings

EXAMPLES = 300  # in a round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    end = time.monotonic() + parser.parse_args().seconds
    settings.register_profile("random", derandomize=False, max_examples=EXAMPLES, deadline=None, database=None)
    settings.load_profile("random")
    from tests.router.prompts import test_chunking  # a property takes its settings as it is defined

    rounds: Counter[str] = Counter()
    spent_s = {test: 0.0 for test in vars(test_chunking).values() if hasattr(test, "is_hypothesis_test")}
    while time.monotonic() < end:
        start = time.monotonic()
        test = min(spent_s, key=spent_s.__getitem__)
        test()  # a failure raises, with the smallest input that shows it
        spent_s[test] += time.monotonic() - start
        rounds[test.__name__] += 1
    for name, count in rounds.items():
        print(f"{count * EXAMPLES:9,} inputs passed {name}")


if __name__ == "__main__":
    main()
