"""The structs that hold a model's weights: one for each module, with the keys of its `state_dict` as the fields."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import Axis, DType, TensorType
from shapescript.importer import spelling
from shapescript.importer.terms import Draft

Path = tuple[str, ...]
STANDARD = ("Linear", "Projection", "Embedding", "LayerNorm", "RMSNorm", "BatchNorm", "Conv1d", "Conv2d")
_LEAST_NAMED = 16  # Smaller sizes are too often equal by chance.


@dataclass
class Part:
    """A tensor, or a module that has some."""

    tensor: torch.Tensor | None = None
    members: dict[str, Part] = field(default_factory=dict)
    type: str = ""  # as it is written
    standard: str | None = None  # its struct's name, if that is one of `std.nn`
    is_list: bool = False

    def at(self, path: Path) -> Part | None:
        found = self.members.get(path[0]) if path else self
        return found.at(path[1:]) if found and path else found

    def fields(self) -> dict[str, str]:
        """The name of each member's field. A key that could not be one, such as `a-b`, gets the nearest that can."""
        names = {key: key for key in self.members if re.fullmatch(r"[A-Za-z_]\w*|0|[1-9]\d*", key, re.ASCII)}
        for key in self.members.keys() - names.keys():
            names[key] = spelling.unused(spelling.identifier(key), names.values())
        return {key: names[key] for key in self.members}

    def access(self, path: Path) -> str:
        """What follows this part's variable, to reach the part at `path`."""
        if not path:
            return ""
        step = f"[{path[0]}]" if self.is_list else f".{self.fields()[path[0]]}"
        return step + self.members[path[0]].access(path[1:])

    def value(self) -> Any:
        """The tensors, nested as a call takes them."""
        if self.tensor is not None:
            return self.tensor
        values = {name: self.members[key].value() for key, name in self.fields().items()}
        return [values[str(i)] for i in range(len(values))] if self.is_list else values


def camel_case(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in spelling.identifier(name).split("_"))


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", spelling.identifier(name)).lower()


def choose_dims(tensors: Sequence[torch.Tensor], settings: Mapping[str, object]) -> dict[str, int]:
    """Names the commonest size of the weights `Width`, and each other after the one setting that has its value."""
    counts = Counter(size for tensor in tensors for size in tensor.shape if size >= _LEAST_NAMED)
    dims: dict[str, int] = {}
    for size, _ in counts.most_common():
        names = [name for name, value in settings.items() if type(value) is int and value == size]
        if not dims or len(names) == 1:
            dims[spelling.unused(camel_case(names[0]) if dims else "Width", dims, STANDARD, ["Model"])] = size
    return dims


def _standard(kind: str, part: Part) -> tuple[str, list[int]] | None:
    """The struct of `std.nn` that has exactly a module's tensors, and its sizes."""
    shapes = {key: list(member.tensor.shape) for key, member in part.members.items() if member.tensor is not None}
    dtypes = {member.tensor.dtype if member.tensor is not None else None for member in part.members.values()}
    if not kind.startswith("torch.nn.") or len(dtypes) > 1 or not getattr(dtypes.pop(), "is_floating_point", False):
        return None
    match kind.rpartition(".")[2], sorted(shapes), shapes.get("weight"):
        case "Linear" | "NonDynamicallyQuantizableLinear", ["bias", "weight"], [o, i]:
            return "Linear", [i, o]
        case "Linear", ["weight"], [o, i]:
            return "Projection", [i, o]
        case "Embedding", ["weight"], [n, d]:
            return "Embedding", [n, d]
        case "LayerNorm", ["bias", "weight"] | ["weight"], [d]:
            return "LayerNorm", [d]
        case "RMSNorm", ["weight"], [d]:
            return "RMSNorm", [d]
        case "BatchNorm1d" | "BatchNorm2d" | "BatchNorm3d", ["bias", "running_mean", "running_var", "weight"], [c]:
            return "BatchNorm", [c]
        case ("Conv1d" | "Conv2d") as name, ["bias", "weight"] | ["weight"], [o, i, k, *rest] if rest in ([], [k]):
            return name, [i, o, k]
    return None


def declare_structs(draft: Draft, tensors: Mapping[Path, torch.Tensor], classes: Mapping[Path, str]) -> Part:
    """`classes` has the qualified name of each module's class, where that is known."""
    root = Part()
    for path, tensor in tensors.items():
        part = root
        for key in path:
            part = part.members.setdefault(key, Part())
        part.tensor = tensor

    def declare(part: Part, path: Path) -> None:
        if part.tensor is not None:
            axes = tuple(Axis(draft.named(Size.of(size))) for size in part.tensor.shape)
            part.type = spelling.tensor_type(TensorType(spelling.our_dtype(part.tensor.dtype), axes))
            return
        for key, member in part.members.items():
            declare(member, (*path, key))
        members, kind = list(part.members.values()), classes.get(path, "")
        is_numbered = set(part.members) == set(map(str, range(len(members))))
        if path and (found := _standard(kind, part)):
            dtype = spelling.our_dtype(part.members["weight"].value().dtype)
            sizes = ", ".join(spelling.size(draft.named(Size.of(size))) for size in found[1])
            part.standard, part.type = found[0], f"{dtype} " * (dtype is not DType.F32) + f"{found[0]}({sizes})"
        elif path and is_numbered and all(x.type == members[0].type and x.members and not x.is_list for x in members):
            part.is_list, part.type = True, f"{members[0].type}[{len(members)}]"
        else:
            name = kind.rpartition(".")[2]
            if not name or kind.startswith("torch.nn.modules.container."):
                name = next((key for key in reversed(path) if not key.isdigit()), "Layers")
            lines = "".join(f"    {name}: {part.members[key].type}\n" for key, name in part.fields().items())
            part.type = draft.declare("struct", camel_case(name) if path else "Model", f":\n{lines}", is_main=not path)

    if tensors:
        declare(root, ())
    return root
