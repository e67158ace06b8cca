"""Reads a setting's value as users of TGI, vLLM and SGLang write it, before pydantic checks it."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from tokenloom_launcher.flags.aliases import VALUE_ALIASES
from tokenloom_launcher.flags.kinds import NEUTRAL_VALUES
from tokenloom_proto.durations import parse_duration

KEY_SETTINGS = ("api_key", "api_keys_file", "admin_key")  # left empty by mistake, these would leave the server open
PATH_SETTINGS = re.compile(r"model_id|draft_model|huggingface_hub_cache|api_keys_file|ssl_(.*file|ca_certs)|.*_dir")
SIZE_SETTINGS = re.compile(r".*_(tokens|bytes|memory|pixels)|payload_limit")  # not times, where 5m would be minutes
SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)(?P<unit>[kmgt]|[KMGT]i?)")
JSON_LIST = re.compile(r'\[\s*[]{"]')  # and not a folder such as [old]/adapter
OLD_MEDIA_LIMITS = re.compile(r"\w+=\d+(, ?\w+=\d+)*")  # image=2,video=1


def read_value(name: str, field: FieldInfo, value: Any) -> Any:
    """Rewrite a value into the form that its setting takes, or raise ValueError if it has no meaning."""
    if isinstance(value, list) and name == "lora_adapters":
        return [entry for text in value for entry in _adapter_entries(text)]
    if not isinstance(value, str):
        return value
    if not value and field.default is None and name not in KEY_SETTINGS:
        return None
    if name == "kv_cache_dtype":
        value = "auto" if value.lower() in (*NEUTRAL_VALUES, "0") else value.lower()
    if value in VALUE_ALIASES.get(name, {}):
        return VALUE_ALIASES[name][value]
    if PATH_SETTINGS.fullmatch(name):
        _check_home(value)
    if name == "idle_unload":
        return _idle_seconds(value)
    if SIZE_SETTINGS.fullmatch(name):
        return _size(value)
    if name == "limit_mm_per_prompt":
        return _media_limits(value)
    if field.default == {}:
        return parse_json(value)
    return value


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error}); in a shell, put it in single quotes") from None


def _size(text: str) -> int | str:
    """As in vLLM, 4k is 4,000 and 4K is 4,096. SGLang writes the latter 4Ki."""
    size = SIZE.fullmatch(text.strip())
    if not size:
        return text
    unit = size["unit"][0]
    if unit.isupper() and "." in size["number"]:
        raise ValueError(f"{unit} counts in powers of 1,024 and takes no decimals; {unit.lower()} does")
    base = 1024 if unit.isupper() else 1000
    power = "kmgt".index(unit.lower()) + 1
    return int(Decimal(size["number"]) * base**power)


def _check_home(path: str) -> None:
    """`~models/x` is an easy slip for `~/models/x`."""
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ValueError("it begins with ~, but there is no such home folder") from None


def _idle_seconds(text: str) -> float | None:
    """As in Ollama and llama.cpp, a negative time is for ever."""
    if text.lower() in (*NEUTRAL_VALUES, "never"):
        return None
    seconds = parse_duration(text)
    return seconds if seconds >= 0 else None


def _media_limits(text: str) -> Any:
    if OLD_MEDIA_LIMITS.fullmatch(text):
        return dict(pair.strip().split("=") for pair in text.split(","))
    limits = parse_json(text)
    if not isinstance(limits, dict):
        return limits
    counts = {}
    for kind, limit in limits.items():
        if not isinstance(limit, dict):
            counts[kind] = limit
        elif "count" in limit:  # its other fields only size the dummy inputs with which vLLM measures memory
            counts[kind] = limit["count"]
    return counts


def _adapter_entries(text: str) -> list[str]:
    """vLLM also takes all the adapters as one JSON list."""
    if not JSON_LIST.match(text):
        return [text]
    return [entry if isinstance(entry, str) else json.dumps(entry) for entry in parse_json(text)]
