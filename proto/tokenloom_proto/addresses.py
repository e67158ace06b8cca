"""Decides whether an address that a client chose is one that the operator allows."""

import ipaddress
import re

_ADDRESS = re.compile(r"([\w.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::(\d{1,5}))?", re.ASCII)
_PATTERN = re.compile(r"(.*?)(?::([\d*]+))?", re.DOTALL)


def is_allowed(address: str, pattern: str) -> bool:
    """Tell whether the address fits the pattern. Both are host or host:port, and the pattern may have `*` in either.

    In a name `*` stays within one label, so 10.0.* does not match 10.0.example.com.
    """
    address_parts = _ADDRESS.fullmatch(address)
    pattern_parts = _PATTERN.fullmatch(pattern)
    if not address_parts or not pattern_parts:
        return address == pattern
    host, port = address_parts.groups("")
    host_pattern, port_pattern = pattern_parts.groups("")
    if host_pattern == "*":
        return not port_pattern or _matches(port, port_pattern)
    return _host_matches(host, host_pattern) and _matches(port, port_pattern)


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _host_matches(host: str, pattern: str) -> bool:
    if is_ip_address(host.strip("[]")):
        return _matches(host, pattern)
    is_for_names = bool(re.search("[A-Za-z]", pattern)) and not pattern.startswith("[")
    return is_for_names and _matches(host, pattern, star="[^.]*")


def _matches(text: str, pattern: str, star: str = ".*") -> bool:
    literal_parts = map(re.escape, pattern.split("*"))
    return bool(re.fullmatch(star.join(literal_parts), text))
