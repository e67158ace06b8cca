"""Whether an address that a client chose is one that the operator allows."""

import ipaddress
import re

_ADDRESS = re.compile(r"([\w.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::(\d{1,5}))?", re.ASCII)
_PATTERN = re.compile(r"(.*?)(?::([\d*]+))?", re.DOTALL)


def is_allowed(address: str, pattern: str) -> bool:
    """Both are host or host:port. In a name `*` stays within one label, so 10.0.* does not match 10.0.example.com."""
    if not (parts := _ADDRESS.fullmatch(address)) or not (wanted := _PATTERN.fullmatch(pattern)):
        return address == pattern
    (host, port), (hosts, ports) = parts.groups(""), wanted.groups("")
    if hosts == "*":
        return not ports or _matches(port, ports)
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        is_for_names = re.search("[A-Za-z]", hosts) and not hosts.startswith("[")
        return bool(is_for_names) and _matches(host, hosts, "[^.]*") and _matches(port, ports)
    return _matches(host, hosts) and _matches(port, ports)


def _matches(text: str, pattern: str, star: str = ".*") -> bool:
    return bool(re.fullmatch(star.join(map(re.escape, pattern.split("*"))), text))
