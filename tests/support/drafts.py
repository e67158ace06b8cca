"""Compares an engine that drafts with one that does not."""

import random

from tests.support.engines import answer, generate, replanned
from tokenloom_shard.speculation.speculator import Drafter, Speculator


class Seer(Drafter):
    """Knows each answer, and gets a token in five wrong."""

    def __init__(self, outputs):
        self.answers, self.random = [ids_of(output) + [0] * 9 for output in outputs], random.Random(0)

    def num_likely(self, sequence, most, least_chance):
        return most

    def draft(self, wanted):
        for sequence, drafts in wanted.items():
            rights = self.answers[sequence.spec.id][sequence.num_generated :][: drafts.room]
            wrong = self.random.choice([5, 81])  # with a real tokenizer, a grammar forbids the first and allows letters
            drafts.follow([id_ if self.random.random() < 0.8 else wrong for id_ in rights])

    def forget(self, sequence):
        pass


def ids_of(output):
    return [token.id for token in output.tokens]


def without_drafts(engine):
    plain = replanned(engine)
    plain.speculator = None
    return plain


def with_seer(engine, expected, **limits):
    engine = replanned(engine, **limits)
    engine.speculator = Speculator(Seer(expected), 6, engine.info.limits, "cpu")
    return engine


def check_unchanged(engine, requests, drafting=None, **limits):
    """Gives the load of the engine that drafted."""
    expected = generate(without_drafts(engine), requests)
    drafting = drafting or with_seer(engine, expected, **limits)
    for ours, theirs in zip(generate(drafting, requests), expected, strict=True):
        assert (answer(ours), ours.finish, ours.hidden_states) == (answer(theirs), theirs.finish, theirs.hidden_states)
    assert not drafting.load().used_pages
    return drafting.load()
