"""The pattern of each `format` that a string can be held to."""

HEX = "[0-9a-fA-F]"
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
_CLOCK_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR_SPAN = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAILBOX_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = f"{HEX}{{1,4}}"
_URI_TEXT = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*"


def _groups(least: int, most: int) -> str:
    """Give a pattern for some groups of an IPv6 address, with colons between them."""
    if most == 0:
        return ""
    some = f"{_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}"
    return some if least else f"({some})?"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8))])
# llguidance knows these too, but only within the quotes of JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_CALENDAR_SPAN}({_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)",
    "email": rf"{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//\[({_IPV6})\])?{_URI_TEXT}(#{_URI_TEXT})?",
}

_BASE64 = "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}==|[a-zA-Z0-9+/]{3}=)?"
# llguidance lacks these.
OTHER_FORMATS = {
    **{f"uuid{n}": f"{HEX}{{8}}-{HEX}{{4}}-{n}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}" for n in range(1, 9)},
    "base64": _BASE64,
    "byte": _BASE64,
    "base64url": _BASE64.replace("+/", "_-"),
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
    "json-pointer": "(/([^~/]|~[01])*)*",
    "name-email": f"{FORMATS['email']}|[a-zA-Z0-9 ]+ <{FORMATS['email']}>",
    "ipvanyaddress": f"{FORMATS['ipv4']}|{FORMATS['ipv6']}",
    "ipv4interface": f"{FORMATS['ipv4']}(/([12]?[0-9]|3[0-2]))?",
    "ipv6interface": f"({FORMATS['ipv6']})(/([1-9]?[0-9]|1[01][0-9]|12[0-8]))?",
}
OTHER_FORMATS["ipvanyinterface"] = f"{OTHER_FORMATS['ipv4interface']}|{OTHER_FORMATS['ipv6interface']}"
