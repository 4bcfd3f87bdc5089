"""The ways in which torch_npu, torch and HCCL turn a variable's text into a value."""

import ipaddress
import re

from npu_async.settings.limits import MAX_SECONDS, MILLISECOND, SECOND
from npu_async.settings.variables.row import Parser

_LEADING_INTEGER = re.compile(r"\s*([+-]?)0*([0-9]{1,19})", re.ASCII)
_ALGORITHMS = "ring H-D_R NHR NHR_V1 NB AHC AHC_BROKE pipeline pairwise fullmesh NA null".split()
_OPS_WITH_AN_ALGORITHM = """
    allgather allreduce alltoall broadcast gather others receive reduce reducescatter scatter send
    sendrecv
""".split()
_MOST_RETRIES, _LONGEST_PAUSE_MS = 10, 60_000


def _require(holds: object, expected: str) -> None:
    if not holds:
        raise ValueError(expected)


def _either(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"


def one_of(choices: str, any_case: bool = False) -> Parser:
    """Return a parser that takes only these words."""
    words = choices.split()

    def parse(text: str) -> str:
        word = text.lower() if any_case else text
        _require(word in words, _either(words))
        return word

    return parse


# torch_npu's own.


def has_leading_integer(text: str) -> bool:
    return _LEADING_INTEGER.match(text) is not None


def leading_integer(text: str) -> int:
    """Read as C's `strtol` does, into 32 bits. A text with no number at its start gives 0."""
    found = _LEADING_INTEGER.match(text)
    number = int(found[1] + found[2]) if found else 0
    return (number + 2**31) % 2**32 - 2**31


def switch(text: str) -> bool:
    """Read a switch, which any number but 0 turns on. So `true` turns it off."""
    return leading_integer(text) != 0


def level(highest: int) -> Parser:
    """Return a parser for a leading integer from 0 up to this."""

    def parse(text: str) -> int:
        number = leading_integer(text)
        _require(0 <= number <= highest, _either([str(n) for n in range(highest + 1)]))
        return number

    return parse


def at_least(lowest: int) -> Parser:
    """Return a parser for a leading integer from this up."""

    def parse(text: str) -> int:
        number = leading_integer(text)
        _require(number >= lowest, "positive" if lowest == 1 else f"{lowest} or more")
        return number

    return parse


def silent_check_options(text: str) -> str:
    """Return the `key:value` options that torch_npu finds, which strips no space from them."""
    pairs = (item.split(":") for item in text.split(","))
    options = {"enable": "false"} | {pair[0]: pair[1] for pair in pairs if len(pair) == 2}
    for key in ("enable", "with_checksum") if options["enable"] == "true" else ("enable",):
        _require(options.get(key, "false") in ("true", "false"), f"true or false for {key}")
    return ",".join(f"{key}:{value}" for key, value in options.items() if " " not in key + value)


# torch's, which torch_npu uses for the variables that it has taken over from NCCL.


def boolean(text: str) -> bool:
    is_on = text.lower() in ("1", "y", "yes", "t", "true")
    _require(is_on or text.lower() in ("0", "n", "no", "f", "false"), "0 or 1")
    return is_on


def integer(text: str) -> int:
    """Read as C++'s `stoi` does, which needs a number of 32 bits at the start."""
    found = _LEADING_INTEGER.match(text)
    _require(found and int(found[2]) <= MAX_SECONDS, "an integer")
    return leading_integer(text)


# HCCL's.


def digits(lowest: int, highest: int = MAX_SECONDS, step: int = 1) -> Parser:
    """Return a parser for a number in this range, with no sign, space or unit."""
    kind = "an integer" if step == 1 else f"a multiple of {step}"

    def parse(text: str) -> int:
        is_a_number = re.fullmatch(r"[0-9]{1,10}", text)
        is_allowed = is_a_number and int(text) in range(lowest, highest + 1, step)
        _require(is_allowed, f"{kind} from {lowest} to {highest}")
        return int(text)

    return parse


def decimal(text: str) -> float:
    _require(re.fullmatch(r"[0-9]+(\.[0-9]+)?", text), "a number of 0 or more")
    return float(text)


def seconds(text: str) -> int:
    """Read seconds with up to two decimals, and return nanoseconds."""
    found = re.fullmatch(r"([0-9]{1,10})(?:\.([0-9]{1,2}))?", text)
    if found is None or int(found[1]) > MAX_SECONDS:
        raise ValueError(f"a number from 0 to {MAX_SECONDS} with up to 2 decimals")
    return int(found[1]) * SECOND + int((found[2] or "").ljust(3, "0")) * MILLISECOND


def address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.partition("%")[0]))
    except ValueError:
        raise ValueError("an IP address") from None


def _pairs(text: str, separator: str, keys: str, values: str, expected: str) -> dict[str, str]:
    """Read `key:value` items that match two patterns. No key may come twice."""
    items = text.split(separator) if text else []
    found = [re.fullmatch(f"({keys}):({values})", item) for item in items]
    pairs = {match[1]: match[2] for match in found if match}
    _require(len(pairs) == len(items), expected)
    return pairs


def algorithms(text: str) -> dict[int, str]:
    """Read an algorithm for each level. A form for each op is only checked."""
    expected = f"like 'level0:NA;level1:ring', with an algorithm from {', '.join(_ALGORITHMS)}"
    text, names = text.replace(" ", ""), "|".join(_ALGORITHMS)
    if "=" not in text:
        chosen = _pairs(text, ";", "level[0-3]", names, expected)
        return {int(key[-1]): name for key, name in chosen.items()}
    for part in text.split("/"):
        op, _, levels = part.partition("=")
        _require(op in _OPS_WITH_AN_ALGORITHM, f"for {_either(_OPS_WITH_AN_ALGORITHM)}")
        _require(_pairs(levels, ";", "level[0-3]", names, expected), expected)
    return {}


def retry_levels(text: str) -> tuple[str, ...]:
    """Return the levels at which op retry is on. L0, within a server, is taken and does nothing."""
    switches = _pairs(text.replace(" ", ""), ",", "L[012]", "[01]", "like 'L1:1,L2:0'")
    return tuple(name for name in ("L1", "L2") if switches.get(name) == "1")


def retry_wait(text: str) -> int:
    """Return the nanoseconds from a failure to op retry's last try."""
    number = r"\s*([0-9]{1,9})"
    found = re.match(rf"MaxCnt:{number},\s*HoldTime:{number},\s*IntervalTime:{number}", text)
    tries, first_pause, pause = map(int, found.groups()) if found else (0, 0, 0)
    _require(
        1 <= tries <= _MOST_RETRIES and max(first_pause, pause) <= _LONGEST_PAUSE_MS,
        f"like 'MaxCnt:1,HoldTime:5000,IntervalTime:1000', with 1 to {_MOST_RETRIES} tries and "
        f"at most {_LONGEST_PAUSE_MS} ms",
    )
    return (first_pause + (tries - 1) * pause) * MILLISECOND


def diagnosis_options(text: str) -> str:
    for item in text.replace(" ", "").lower().split(","):
        key, colon, value = item.partition(":")
        _require(colon and ":" not in value, "a list of key:value")
        if key == "inconsistent_check":
            _require(value in ("on", "first", "off"), f"on, first or off for {key}")
    return text


def debug_modules(text: str) -> str:
    modules = set(text.removeprefix("^").upper().split(","))
    known = {"", "ALG", "TASK", "RESOURCE", "AIV_OPS_EXC"}
    _require(modules <= known, "a list of ALG, TASK and RESOURCE")
    return text
