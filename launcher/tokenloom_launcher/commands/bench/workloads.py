"""The requests of a benchmark: made up to given lengths, or read from a file."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from pydantic_core import from_json

from tokenloom_launcher.commands.remote import decode
from tokenloom_proto.errors import TokenloomError

Body = dict[str, Any]
Span = tuple[int, int]  # the least and the most

SYNTHETIC = ["prompt_tokens", "shared_prefix", "prefixes", "send"]  # the settings that a file replaces
TOKEN_IDS = range(300, 30_000)  # ordinary tokens in nearly every vocabulary
# Each is one token in most vocabularies.
WORDS = "time year way day man thing life hand part child eye place work week case point home water room area"
WORDS += " money story fact month book job word side kind head house friend hour game line end law car city name"


@dataclass(frozen=True)
class Workload:
    requests: int = 32  # in a round
    concurrency: int = 8
    rate: float | None = None  # if set, requests arrive at random, however many are open
    prompt_tokens: Span = (128, 128)
    new_tokens: Span = (128, 128)
    shared_prefix: int = 0
    prefixes: int = 1
    send: str = "ids"
    lines: list[Body] = field(default_factory=list)  # of a file

    def settings(self) -> dict[str, object]:
        """Those that have an effect."""
        idle = ["lines", "concurrency" if self.rate else "rate"] + SYNTHETIC * bool(self.lines)
        return {name: value for name, value in vars(self).items() if name not in idle}

    def bodies(self, rng: random.Random, round_: int) -> list[Body]:
        """A file's lines are taken in order, so that a round has new ones as long as they last."""
        if self.lines:
            taken = range(round_ * self.requests, (round_ + 1) * self.requests)
            return [{"max_tokens": rng.randint(*self.new_tokens)} | self.lines[i % len(self.lines)] for i in taken]
        units: Any = TOKEN_IDS if self.send == "ids" else WORDS.split()
        prefixes, bodies = [rng.choices(units, k=self.shared_prefix) for _ in range(self.prefixes)], []
        for index in range(self.requests):
            whole = prefixes[index % self.prefixes] + rng.choices(units, k=rng.randint(*self.prompt_tokens))
            prompt = whole if self.send == "ids" else " ".join(whole)
            body: Body = {"max_tokens": rng.randint(*self.new_tokens), "ignore_eos": True}
            body |= {"messages": [{"role": "user", "content": prompt}]} if self.send == "chat" else {"prompt": prompt}
            bodies.append(body)
        return bodies


PRESETS = {
    "single": Workload(2, 1, prompt_tokens=(64, 64)),
    "batch": Workload(32, 16, prompt_tokens=(64, 192), new_tokens=(64, 192)),
    "long-prompt": Workload(2, 1, prompt_tokens=(2048, 2048), new_tokens=(1, 1)),
    "shared-prefix": Workload(16, 8, prompt_tokens=(32, 32), new_tokens=(32, 32), shared_prefix=1536),
}


class Message(BaseModel, extra="allow"):
    role: str
    content: str | list[Body] | None = None


class Line(BaseModel, extra="allow"):
    """Other fields are for the server to judge."""

    prompt: str | list[NonNegativeInt] | None = None
    messages: list[Message] | None = None
    max_tokens: PositiveInt | None = None
    n: int | None = Field(None, ge=1, le=1)  # several replies in one stream would blur the times between tokens


def read_prompts(path: Path) -> list[Body]:
    bodies = []
    for number, text in enumerate(decode(path.read_bytes(), str(path)).split("\n"), 1):
        if not (text := text.strip().lstrip("\ufeff")):  # files that were joined have a mark in the middle
            continue
        try:
            value = from_json(text, allow_inf_nan=False)
            if not isinstance(value, dict | str):
                raise ValueError("not an object")
            body = Line.model_validate(value if isinstance(value, dict) else {"prompt": value})
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(str(part) for part in first["loc"] if part != "str")  # which names a side of a union
            raise TokenloomError(f"{path}, line {number}: `{where}`: {first['msg']}") from None
        except ValueError as error:
            cause = str(error).replace("at line 1 ", "at ")
            raise TokenloomError(f'{path}, line {number}: {cause}; each line must be like {{"prompt": "Hi"}}') from None
        if bool(body.prompt) == bool(body.messages):
            raise TokenloomError(f"{path}, line {number}: it needs exactly one of `prompt` and `messages`, not empty")
        bodies.append(body.model_dump(exclude_none=True, exclude={"messages" if body.prompt else "prompt"}))
    if not bodies:
        raise TokenloomError(f"{path} has no prompts")
    return bodies
