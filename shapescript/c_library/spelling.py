"""Spells names, strings and comments in C, so that no text of a `.ss` file can become code."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

# The keywords of C and C++, the macros that common headers define, and the names that our own header uses.
_RESERVED = frozenset(
    re.findall(
        r"\w+",
        """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
        co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
        default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
        int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
        reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
        template this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using
        virtual void volatile wchar_t while xor xor_eq
        EOF I INFINITY NAN NULL complex errno imaginary linux noreturn stderr stdin stdout unix
        DLDataType DLDevice DLDeviceType DLManagedTensor DLTensor kDLCPU kDLCUDA kDLCUDAHost""",
    )
)
# What C keeps for its implementations, what `stdint.h` and `stddef.h` may define, and our runtime's own names.
_RESERVED_START = re.compile(r"_[A-Z_]|ss_|SS_|\d")
_RESERVED_WHOLE = re.compile(r"(u?int\w*|size|ptrdiff|max_align)_t|(U?INT\w*|SIZE|PTRDIFF|WCHAR|WINT)_(MIN|MAX|WIDTH)")


class CNames:
    """Hands out identifiers that differ from each other. One that is taken or reserved gains an underscore."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)

    def new(self, wanted: str) -> str:
        name = re.sub(r"[^A-Za-z0-9_]", "_", wanted)
        name = f"x{name}" if _RESERVED_START.match(name) else name
        while name in self.taken or name in _RESERVED or _RESERVED_WHOLE.fullmatch(name):
            name += "_"
        self.taken.add(name)
        return name


def string(text: str) -> str:
    """A question mark is escaped too, as it could start a trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in data) + '"'


def comment(*paragraphs: str) -> str:
    text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", "\n\n".join(filter(None, paragraphs)))
    lines = ["".join(c if c.isprintable() else " " for c in line) for line in text.splitlines()]
    return f"/** {lines[0]} */" if len(lines) == 1 else "\n".join(["/**", *(f" * {x}".rstrip() for x in lines), " */"])


def integer(number: int) -> str:
    return "INT64_MIN" if number == -(2**63) else str(int(number))


def double(number: float) -> str:
    return float(number).hex() if math.isfinite(number) else "-INFINITY" if number < 0 else "INFINITY"
