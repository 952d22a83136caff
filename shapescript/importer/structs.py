"""The structs that hold a model's weights: one for each module, with the keys of its `state_dict` as the fields."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType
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
    template: str = ""  # its type, with `{}` for each of `sizes`
    sizes: list[str] = field(default_factory=list)
    standard: str | None = None  # its struct's name, if that is one of `std.nn`
    is_list: bool = False

    @property
    def type(self) -> str:
        return self.template.format(*self.sizes)

    def at(self, path: Path) -> Part | None:
        found = self.members.get(path[0]) if path else self
        return found.at(path[1:]) if found and path else found

    def fields(self) -> dict[str, str]:
        """The name of each member's field. A key that could not be one, such as `a-b`, gets the nearest that can."""
        names = {key: key for key in self.members if re.fullmatch(r"[A-Za-z_]\w*|0|[1-9]\d*", key, re.ASCII)}
        for key in sorted(self.members.keys() - names.keys()):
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


def _take_existing_type(draft: Draft, part: Part, kind: str, is_root: bool) -> bool:
    """Gives a part its type, if that is a tensor's, a list's or one of `std.nn`."""
    members, numbers = list(part.members.values()), list[int]()
    is_numbered = set(part.members) == set(map(str, range(len(members))))
    if part.tensor is not None:
        dtype, numbers = spelling.our_dtype(part.tensor.dtype), list(part.tensor.shape)
        part.template = f"{str(dtype) * (dtype is not DType.F32)}[{' '.join(['{}'] * len(numbers))}]"
    elif found := not is_root and _standard(kind, part):
        dtype, (part.standard, numbers) = spelling.our_dtype(members[0].value().dtype), found
        part.template = f"{dtype} " * (dtype is not DType.F32) + f"{part.standard}({', '.join(['{}'] * len(numbers))})"
    elif (
        not is_root and is_numbered and all(x.type == members[0].type and x.members and not x.is_list for x in members)
    ):
        part.is_list, part.template, part.sizes = (
            True,
            f"{members[0].template}[{{}}]",
            [*members[0].sizes, str(len(members))],
        )
    part.sizes += [spelling.size(draft.named(Size.of(number))) for number in numbers]
    return bool(part.template)


def _struct_name(path: Path, kind: str) -> str:
    """A container, such as a `Sequential`, is named after its attribute."""
    if kind and not kind.startswith("torch.nn.modules.container."):
        return camel_case(kind.rpartition(".")[2])
    return camel_case(next((key for key in reversed(path) if not key.isdigit()), "Layers"))


def _declare_struct(draft: Draft, name: str, lines: str, parts: Sequence[Part], is_root: bool) -> None:
    """Declares one struct for parts that differ only in their sizes. Each size that differs is a parameter."""
    columns = list(zip(*([size for x in part.members.values() for size in x.sizes] for part in parts), strict=True))
    parameters: dict[tuple[str, ...], str] = {}
    for column in columns:
        if len(set(column)) > 1 and column not in parameters:
            free = (letter for letter in "cdefghjk" if letter not in parameters.values())
            parameters[column] = spelling.unused(next(free, "c"), parameters.values())
    head = f"({', '.join(parameters.values())})" * bool(parameters)
    fields = lines.format(*(parameters.get(column, column[0]) for column in columns))
    name = draft.declare("struct", "Model" if is_root else name, f"{head}:\n{fields}", is_main=is_root)
    for i, part in enumerate(parts):
        part.template = name + f"({', '.join(['{}'] * len(parameters))})" * bool(parameters)
        part.sizes = [column[i] for column in parameters]


def declare_structs(draft: Draft, tensors: Mapping[Path, torch.Tensor], classes: Mapping[Path, str]) -> Part:
    """`classes` has the qualified name of each module's class, where that is known."""
    root = Part()
    for path, tensor in tensors.items():
        part = root
        for key in path:
            part = part.members.setdefault(key, Part())
        part.tensor = tensor

    heights: dict[int, list[tuple[Part, Path]]] = {}

    def visit(part: Part, path: Path) -> int:
        height = max((visit(member, (*path, key)) + 1 for key, member in part.members.items()), default=0)
        heights.setdefault(height, []).append((part, path))
        return height

    for height in range(visit(root, ()) + 1 if tensors else 0):
        alike: dict[tuple[str, str], list[Part]] = {}
        for part, path in heights[height]:
            if not _take_existing_type(draft, part, classes.get(path, ""), is_root=not path):
                lines = "".join(f"    {name}: {part.members[key].template}\n" for key, name in part.fields().items())
                alike.setdefault((_struct_name(path, classes.get(path, "")), lines), []).append(part)
        for (name, lines), parts in alike.items():
            _declare_struct(draft, name, lines, parts, is_root=parts[0] is root)
    return root
