"""The requests of a benchmark: made up to given lengths, or read from a file."""

import itertools
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from pydantic_core import from_json

from tokenloom_launcher.commands.remote import decode
from tokenloom_proto.errors import TokenloomError

Body = dict[str, Any]
LengthRange = tuple[int, int]  # the least and the most

SYNTHETIC = ["prompt_tokens", "shared_prefix", "prefixes", "send"]  # the settings that a file replaces
TOKEN_IDS = range(300, 30_000)  # ordinary tokens in nearly every vocabulary
# Each is one token in most vocabularies.
WORDS = "time year way day man thing life hand part child eye place work week case point home water room area"
WORDS += " money story fact month book job word side kind head house friend hour game line end law car city name"


@dataclass(frozen=True)
class RoundPlan:
    """The requests of one round, which every server gets."""

    bodies: list[Body]
    starts_s: list[float]  # the earliest that each is sent, from the round's start
    max_open: int


@dataclass(frozen=True)
class Workload:
    """Describes a kind of traffic, and makes each round's requests. The fields have the names of their flags."""

    requests: int = 32  # in a round
    concurrency: int = 8
    rate: float | None = None  # if set, requests arrive at random, however many are open
    prompt_tokens: LengthRange = (128, 128)
    new_tokens: LengthRange = (128, 128)
    shared_prefix: int = 0
    prefixes: int = 1
    send: str = "ids"
    lines: list[Body] = field(default_factory=list)  # of a file

    def settings(self) -> dict[str, object]:
        """Give the fields that have an effect, for the JSON of the results."""
        unused = ["lines", "concurrency" if self.rate else "rate"]
        if self.lines:
            unused += SYNTHETIC
        return {name: value for name, value in vars(self).items() if name not in unused}

    def plan_round(self, rng: random.Random, round_: int, extra_fields: Body) -> RoundPlan:
        bodies = [{"temperature": 0} | body | extra_fields for body in self.bodies(rng, round_)]
        if not self.rate:
            return RoundPlan(bodies, [0] * len(bodies), max_open=self.concurrency)
        gaps_s = [rng.expovariate(self.rate) for _ in bodies[1:]]
        return RoundPlan(bodies, [0, *itertools.accumulate(gaps_s)], max_open=len(bodies))

    def bodies(self, rng: random.Random, round_: int) -> list[Body]:
        """A file's lines are taken in order, so that a round has new ones as long as they last."""
        if self.lines:
            taken = range(round_ * self.requests, (round_ + 1) * self.requests)
            return [{"max_tokens": rng.randint(*self.new_tokens)} | self.lines[i % len(self.lines)] for i in taken]
        units: Any = TOKEN_IDS if self.send == "ids" else WORDS.split()
        prefixes = [rng.choices(units, k=self.shared_prefix) for _ in range(self.prefixes)]
        bodies = []
        for index in range(self.requests):
            prompt = prefixes[index % self.prefixes] + rng.choices(units, k=rng.randint(*self.prompt_tokens))
            body: Body = {"max_tokens": rng.randint(*self.new_tokens), "ignore_eos": True}
            if self.send == "ids":
                body["prompt"] = prompt
            elif self.send == "text":
                body["prompt"] = " ".join(prompt)
            else:
                body["messages"] = [{"role": "user", "content": " ".join(prompt)}]
            bodies.append(body)
        return bodies


PRESETS = {
    "single": Workload(requests=2, concurrency=1, prompt_tokens=(64, 64)),
    "batch": Workload(requests=32, concurrency=16, prompt_tokens=(64, 192), new_tokens=(64, 192)),
    "long-prompt": Workload(requests=2, concurrency=1, prompt_tokens=(2048, 2048), new_tokens=(1, 1)),
    "shared-prefix": Workload(
        requests=16, concurrency=8, prompt_tokens=(32, 32), new_tokens=(32, 32), shared_prefix=1536
    ),
}


class Message(BaseModel, extra="allow"):
    role: str
    content: str | list[Body] | None = None


class Line(BaseModel, extra="allow"):
    """One line of a file of prompts. Other fields are for the server to judge."""

    prompt: str | list[NonNegativeInt] | None = None
    messages: list[Message] | None = None
    max_tokens: PositiveInt | None = None
    n: int | None = Field(None, ge=1, le=1)  # several replies in one stream would blur the times between tokens


def read_prompts(path: Path) -> list[Body]:
    bodies = []
    lines = decode(path.read_bytes(), str(path)).split("\n")
    for number, line in enumerate(lines, 1):
        text = line.strip().lstrip("\ufeff")  # files that were joined have a byte-order mark in the middle
        if text:
            bodies.append(_read_line(text, f"{path}, line {number}"))
    if not bodies:
        raise TokenloomError(f"{path} has no prompts")
    return bodies


def _read_line(text: str, source: str) -> Body:
    try:
        value = from_json(text, allow_inf_nan=False)
        if not isinstance(value, dict | str):
            raise ValueError("not an object")
        line = Line.model_validate(value if isinstance(value, dict) else {"prompt": value})
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"] if part != "str")  # which names a side of a union
        raise TokenloomError(f"{source}: `{where}`: {first['msg']}") from None
    except ValueError as error:
        cause = str(error).replace("at line 1 ", "at ")
        raise TokenloomError(f'{source}: {cause}; each line must be like {{"prompt": "Hi"}}') from None
    if bool(line.prompt) == bool(line.messages):
        raise TokenloomError(f"{source}: it needs exactly one of `prompt` and `messages`, not empty")
    empty_field = "messages" if line.prompt else "prompt"
    return line.model_dump(exclude_none=True, exclude={empty_field})
