"""Pairs a call's arguments with the parameters of its function."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shapescript.frontend.diagnostics import count, error, unknown
from shapescript.frontend.syntax import nodes as s

_TORCH_KEYWORDS = {
    "axis": "write `over=` and the axis's name, such as `over=n`",
    "keepdim": "leave it out: a reduced tensor broadcasts back by the names of its axes",
    "keepdims": "leave it out: a reduced tensor broadcasts back by the names of its axes",
    "dtype": "write the dtype before the shape, as in `zeros(f16[n])`, or convert with `to`",
    "device": "leave it out: everything runs on the device that the arguments are on",
}


def bind_arguments(call: s.Call, names: Sequence[str], optional: Collection[str] = ()) -> dict[str, s.Node]:
    """Returns each parameter's argument, in the order in which the arguments are written."""
    callee, bound = call.callee.text, dict[str, s.Node]()
    usage = f"it takes ({', '.join(name + '=' * (name in optional) for name in names)})"
    for i, argument in enumerate(call.arguments):
        if keyword := argument.keyword:
            if keyword.text not in names:
                message = f"`{callee}` has no parameter `{keyword.text}`"
                if keyword.text in _TORCH_KEYWORDS:
                    raise error("E0104", message, keyword.span, help=_TORCH_KEYWORDS[keyword.text])
                raise unknown("E0301", message, keyword.span, names, usage)
            if keyword.text in bound:
                raise error("E0301", f"`{keyword.text}` is already given by position", keyword.span, note=usage)
        elif i and call.arguments[i - 1].keyword:
            raise error("E0301", "an argument by position cannot follow one by name", argument.value.span)
        elif i >= len(names):
            message = f"`{callee}` takes {count(len(names), 'argument')}, but got {len(call.arguments)}"
            raise error("E0301", message, argument.value.span, note=usage)
        bound[keyword.text if keyword else names[i]] = argument.value
    if missing := [f"`{name}`" for name in names if name not in bound and name not in optional]:
        raise error("E0301", f"`{callee}` needs {', '.join(missing)}", call.span, note=usage)
    return bound
