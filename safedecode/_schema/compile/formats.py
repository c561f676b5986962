"""The `format`s that are enforced, each as a pattern for the whole string. Any other is an annotation."""

from safedecode._schema.compile.patterns import Pattern, read_pattern

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"

_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = r"[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = rf"({_GROUP}(:{_GROUP}){{7}}|{_SHORTENED}|::([fF]{{4}}:)?{_IPV4})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _uri_char(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"


_SEGMENTS = rf"(/{_uri_char(':@')}*)*"
_AUTHORITY = rf"//({_uri_char(':')}*@)?({_uri_char('')}*|\[[0-9a-fA-F:.]+\])(:\d*)?{_SEGMENTS}"
_SUFFIX = rf"(\?{_uri_char(':@/?')}*)?(#{_uri_char(':@/?')}*)?"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|/?({_uri_char(':@')}+{_SEGMENTS})?){_SUFFIX}"
_PATH = rf"/({_uri_char(':@')}+{_SEGMENTS})?|{_uri_char('@')}+{_SEGMENTS}"
_REFERENCE = rf"{_URI}|({_AUTHORITY}|{_PATH})?{_SUFFIX}"
_POINTER = r"(/([^/~]|~[01])*)*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN})",
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": _REFERENCE,
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    # pydantic's own
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
}


def format_pattern(name: str) -> Pattern:
    return read_pattern(_source(name))


def format_name(pattern: Pattern) -> str | None:
    return next((name for name in FORMATS if _source(name) == pattern.source), None)


def _source(name: str) -> str:
    return f"^({FORMATS[name]})$"
