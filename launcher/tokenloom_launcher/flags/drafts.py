"""vLLM's and SGLang's flags for speculation, whose meanings depend on each other."""

import json
from dataclasses import replace

from tokenloom_launcher.flags.catalog import SPELLINGS, belongs_to
from tokenloom_launcher.flags.kinds import Flag, Given, NoEffect, SettingFlag
from tokenloom_launcher.settings import Command
from tokenloom_shard.settings import MOST_DRAFTS

OUR_ALGORITHMS = ("ngram", "standalone", "none")  # by SGLang's names

HEAD = SPELLINGS["--prediction-head"].flag
SPECULATE = SPELLINGS["--speculate"].flag
DRAFT_MODEL = SPELLINGS["--draft-model"].flag
ALGORITHM = SPELLINGS["--speculative-algorithm"].flag
NUM_STEPS = SPELLINGS["--speculative-num-steps"].flag
CONFIG = SPELLINGS["--speculative-config"].flag
METHOD = SPELLINGS["--spec-method"].flag
NUM_TOKENS = SPELLINGS["--spec-tokens"].flag


def with_our_drafts(uses: list[Given], command: Command) -> list[Given]:
    """Turn the flags that ask for a checkpoint's own head into ours. Those for other heads get no effect."""
    last = {given.flag: given for given in uses}
    asking, count = _sglangs_head(last)
    if not asking:
        asking, count = _vllms_head(last)
    uses = _without_unusable_drafts(uses, last)
    if not asking or not belongs_to(HEAD, command):
        return uses

    ours = [Given(HEAD, HEAD.names[0], True, asking[0].source)]
    if count.isdecimal() and int(count):
        ours.append(Given(SPECULATE, SPECULATE.names[0], str(min(int(count), MOST_DRAFTS)), asking[-1].source))
    translated = {given.flag for given in asking}
    return ours + [given for given in uses if given.flag not in translated]  # first, so that our own flags beat them


def _sglangs_head(last: dict[Flag, Given]) -> tuple[list[Given], str]:
    """Give the flags that ask for the head, if any do, and the number of drafts. EAGLE does if it has no model."""
    algorithm = last[ALGORITHM].text.lower() if ALGORITHM in last else ""
    if algorithm != "nextn" and (algorithm != "eagle" or DRAFT_MODEL in last):
        return [], ""
    if NUM_STEPS in last:
        return [last[ALGORITHM], last[NUM_STEPS]], last[NUM_STEPS].text
    return [last[ALGORITHM]], ""


def _vllms_head(last: dict[Flag, Given]) -> tuple[list[Given], str]:
    """Do the same for --speculative-config, and for the flags that stand for its fields."""
    try:
        config = json.loads(last[CONFIG].text) if CONFIG in last else {}
    except ValueError:
        config = {}
    if not isinstance(config, dict):
        config = {}
    method = last[METHOD].text if METHOD in last else str(config.get("method"))
    if method != "mtp" and not method.endswith("_mtp"):
        return [], ""
    count = last[NUM_TOKENS].text if NUM_TOKENS in last else str(config.get("num_speculative_tokens"))
    return [last[flag] for flag in (METHOD, CONFIG, NUM_TOKENS) if flag in last], count


def _without_unusable_drafts(uses: list[Given], last: dict[Flag, Given]) -> list[Given]:
    """With an algorithm such as EAGLE, SGLang's flags describe a tree of drafts and a head in a folder of its own."""
    if ALGORITHM not in last or last[ALGORITHM].text.lower() in OUR_ALGORITHMS:
        return uses
    kept = []
    for given in uses:
        if isinstance(given.flag, SettingFlag) and given.name.startswith("--speculative-"):
            reason = f"{last[ALGORITHM].text}'s trees of drafts, and heads in folders of their own, are not run"
            given = replace(given, flag=NoEffect(given.flag.names, given.flag.arity, reason))
        kept.append(given)
    return kept
