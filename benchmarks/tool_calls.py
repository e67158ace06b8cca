"""Whether a running server's model calls the right tool, answers in words when none fits, and uses a tool's result.

The requests go through the `openai` client, with `tool_choice` left at auto. Each miss is printed with its reply.

usage: python -m benchmarks.tool_calls [--url URL] [--requests FILE] [--temperature T] [--rounds N]
"""

import argparse
import asyncio
import json
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any

import openai
from openai.types.chat import ChatCompletionMessage

MAX_TOKENS = 100

Case = dict[str, Any]  # an entry of `requests` in the file


class Trial:
    """Sends the requests, which share one list of tools, and keeps the score."""

    def __init__(self, client: openai.AsyncOpenAI, fields: dict[str, Any]) -> None:
        self.outcomes: dict[str, list[bool]] = defaultdict(list)
        self._client = client
        self._fields = fields

    async def check_call(self, case: Case) -> None:
        reply = await self._ask([_user(case["text"])])
        calls = _calls(reply)
        is_right_tool = [name for name, _ in calls] == [case["tool"]]
        self._record("calls the right tool, and no other", is_right_tool, case["text"], reply)
        has_arguments = is_right_tool and _has_arguments(calls[0][1], case["arguments"])
        self._record("and with the right arguments", has_arguments, case["text"], reply)

    async def check_no_call(self, text: str) -> None:
        reply = await self._ask([_user(text)])
        self._record("answers in words when no tool fits", bool(_words(reply)), text, reply)

    async def check_result(self, case: Case) -> None:
        function = {"name": case["tool"], "arguments": json.dumps(case["arguments"])}
        call = {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
        result = {"role": "tool", "tool_call_id": "call_1", "content": case["result"]}
        reply = await self._ask([_user(case["text"]), call, result])
        self._record("answers from a tool's result", case["fact"].lower() in _words(reply).lower(), case["text"], reply)

    async def _ask(self, messages: list[Any]) -> ChatCompletionMessage:
        completion = await self._client.chat.completions.create(messages=messages, **self._fields)
        message: ChatCompletionMessage = completion.choices[0].message
        return message

    def _record(self, measure: str, is_met: bool, text: str, reply: ChatCompletionMessage) -> None:
        self.outcomes[measure].append(is_met)
        if not is_met:
            print(f"missed '{measure}': {text!r} got {reply.content!r} and {_calls(reply)}")


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _calls(reply: ChatCompletionMessage) -> list[tuple[str, str]]:
    return [(call.function.name, call.function.arguments) for call in reply.tool_calls or [] if call.type == "function"]


def _words(reply: ChatCompletionMessage) -> str:
    """Returns the reply's text, or nothing if it calls a tool too."""
    return "" if reply.tool_calls else (reply.content or "").strip()


def _has_arguments(written: str, expected: dict[str, Any]) -> bool:
    try:
        arguments = json.loads(written)
    except ValueError:  # the call was cut short
        return False
    return all(_matches(arguments.get(name), value) for name, value in expected.items())


def _matches(value: object, expected: object) -> bool:
    if isinstance(value, str) and isinstance(expected, str):
        return expected.lower() in value.lower()
    return value == expected


async def measure(flags: argparse.Namespace) -> None:
    cases = tomllib.loads(flags.requests.read_text())
    async with openai.AsyncOpenAI(base_url=f"{flags.url}/v1", api_key=flags.api_key) as client:
        models = await client.models.list()
        fields = {
            "model": models.data[0].id,
            "tools": [{"type": "function", "function": tool} for tool in cases["tools"]],
            "temperature": openai.omit if flags.temperature is None else flags.temperature,
            "max_tokens": MAX_TOKENS,
        }
        trial = Trial(client, fields)
        first, *others = cases["requests"]
        for _ in range(flags.rounds):
            await trial.check_call(first)  # alone, so that the others find the tools in the prefix cache
            await asyncio.gather(
                *map(trial.check_call, others),
                *map(trial.check_no_call, cases["no_tool"]),
                *(trial.check_result(case) for case in cases["requests"] if "result" in case),
            )
    for name, outcomes in trial.outcomes.items():
        print(f"{sum(outcomes):3} of {len(outcomes):3}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:3000")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--requests", type=Path, default=Path(__file__).with_suffix(".toml"))
    parser.add_argument("--temperature", type=float, help="by default none is sent")
    parser.add_argument("--rounds", type=int, default=1, help="how often each request is sent")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
