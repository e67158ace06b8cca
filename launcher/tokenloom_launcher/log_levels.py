"""Reads --log-level as the users of vLLM, SGLang and TGI write it. No value stops a start."""

import logging

LEVELS = {
    **dict.fromkeys(["trace", "debug", "notset"], logging.DEBUG),
    "info": logging.INFO,
    **dict.fromkeys(["warn", "warning"], logging.WARNING),
    "error": logging.ERROR,
    **dict.fromkeys(["critical", "fatal", "off"], logging.CRITICAL),
}
LEVELS |= {str(number): number for number in LEVELS.values()}
PROCESSES = {  # by the targets that mean them, which include TGI's
    "launcher": "launcher",
    "router": "router",
    "shard": "shard",
    "text_generation_launcher": "launcher",
    "text_generation_router": "router",
    "text_generation_server": "shard",
}
EVERY_PROCESS = ""


def read_levels(text: str) -> dict[str, int]:
    """Give the levels in a list such as `warning,router=debug`, by process. What is not understood is left out."""
    levels = {}
    for item in text.lower().split(","):
        target, _, name = item.rpartition("=")
        process = PROCESSES.get(target.strip().replace("-", "_")) if target else EVERY_PROCESS
        if process is not None and name.strip() in LEVELS:
            levels[process] = LEVELS[name.strip()]
    return levels


def level_of(process: str, text: str) -> int:
    levels = read_levels(text)
    return levels.get(process, levels.get(EVERY_PROCESS, logging.INFO))


def shows_requests(text: str) -> bool:
    """Tell whether another server's access log has a line for each request at this level."""
    return level_of("router", text) <= logging.INFO
