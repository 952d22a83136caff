"""Gives meaning to written types and sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import (
    BLOCK,
    DTYPES,
    RANGES,
    Axis,
    Domain,
    DType,
    Index,
    Kind,
    Range,
    ScalarType,
    TensorType,
)
from shapescript.frontend.diagnostics import Failure, count, error, limits, unknown
from shapescript.frontend.items.constants import evaluate_constant
from shapescript.frontend.items.namespace import Namespace
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.parse_expressions import PATTERN_CALLS, SIZE_CALLS, TYPE_CALLS
from shapescript.frontend.typed.types import Leaf, ListType, StructType, TupleType, Type, kind_of, show

RESERVED = frozenset((*DTYPES, *PATTERN_CALLS, *TYPE_CALLS, "causal"))
_SCALARS = {"int": Kind.INT, "float": Kind.FLOAT, "bool": Kind.BOOL}


def check_not_reserved(name: s.Name) -> None:
    if name.text in RESERVED:
        raise error("E0205", f"`{name.text}` is reserved", name.span, help="choose another name")


def check_distinct(names: Iterable[s.Name], what: str) -> None:
    seen: dict[str, Span] = {}
    for name in names:
        if name.text in seen:
            raise error("E0202", f"the {what} `{name.text}` is given twice", name.span, (seen[name.text], "first here"))
        seen[name.text] = name.span


@contextmanager
def _blaming(use: s.Node) -> Iterator[None]:
    """Moves an error to the place where an alias or a struct is used, as it is the sizes of that use that are wrong."""
    try:
        yield
    except Failure as failure:
        if found := failure.diagnostic:
            labels = [(found.span, f"`{use.span.text}` needs it here")]
            failure.diagnostic = replace(found, span=use.span, labels=labels, help=None, replacement=None)
        raise


@dataclass(frozen=True)
class ShapeAlias:
    module: Namespace
    shape: tuple[s.Node, ...]


@dataclass(frozen=True)
class Struct:
    module: Namespace
    syntax: s.Struct
    _instances: dict[tuple[tuple[Size, ...], DType], StructType] = field(default_factory=dict, compare=False)

    def instantiate(self, arguments: Sequence[Size], dtype: DType = DType.F32) -> StructType:
        if (key := (tuple(arguments), dtype)) not in self._instances:
            self._instances[key] = self._resolve(*key)
        return self._instances[key]

    def _resolve(self, arguments: tuple[Size, ...], dtype: DType) -> StructType:
        parameters, fields = self.syntax.parameters, self.syntax.fields
        check_distinct(parameters, "size")
        check_distinct((name for name, _ in fields), "field")
        axes = {p.text: Axis(size, p.text) for p, size in zip(parameters, arguments, strict=True)}
        types = (Annotations(self.module, axes).type(node, dtype) for _, node in fields)
        members, names = limits.members(types, self.syntax.name.span), tuple(name.text for name, _ in fields)
        defaults = tuple(map(self._default, self.syntax.defaults, members))
        return StructType(self.syntax.name.text, str(self.syntax.span), arguments, names, members, defaults, dtype)

    def _default(self, node: s.Node | None, type_: Type) -> bool | int | float | None:
        if node is None:
            return None
        if not isinstance(type_, Leaf) or (isinstance(type_, TensorType) and type_.domain):
            raise error("E0306", "only a number, or a tensor with no domain, can have a default", node.span)
        value, dtype = evaluate_constant(node, self.module), type_.dtype
        if dtype.is_float and not isinstance(value, bool):
            return float(value)
        if kind_of(value) is not dtype.kind or not dtype.limits[0] <= value <= dtype.limits[1]:
            raise error("E0302", f"{node.span.text} is no default for `{show(type_)}`", node.span)
        return value


@dataclass(frozen=True)
class Written:
    """A tensor type as written: any part may be left out."""

    dtype: DType | None = None
    domain: Domain | None = None
    axes: tuple[Axis, ...] | None = None


class Annotations:
    """Resolves types against a file's items and the axes in scope.

    With `invents`, an unknown name is a new generic. `fresh` makes the symbol for a `?k`, where one
    is allowed. `local` is asked about names that are neither axes nor items.
    """

    def __init__(
        self,
        module: Namespace,
        axes: dict[str, Axis] | None = None,
        dtypes: Mapping[str, DType] | None = None,
        invents: bool = False,
        fresh: Callable[[str], Symbol] | None = None,
        local: Callable[[s.Name], Size | None] | None = None,
    ) -> None:
        self.module, self.axes, self.dtypes = module, {} if axes is None else axes, dtypes or {}
        self.invents, self.fresh, self.local = invents, fresh, local
        self.made: dict[str, Symbol] = {}
        self._is_in_alias = False

    def axis_named(self, name: s.Name) -> Axis | None:
        if name.text in self.axes and not self._is_in_alias:
            return self.axes[name.text]
        entity = self.module.lookup_size(name)
        return Axis(entity, name.text) if isinstance(entity, Size) else self.axes.get(name.text)

    def _size_named(self, name: s.Name) -> Size:
        if axis := self.axis_named(name):
            return axis.size
        if self.local and (size := self.local(name)) is not None:
            return size
        entity = self.module.lookup_size(name)
        if isinstance(entity, bool | float):
            raise error("E0402", f"`{name.text}` is {entity}, which is not a size", name.span)
        if isinstance(entity, int):
            return Size.of(entity)
        if isinstance(entity, ShapeAlias):
            raise error("E0206", f"`{name.text}` is a whole shape, not a size", name.span)
        check_not_reserved(name)
        if not self.invents:
            help = f"a size that no parameter gives is written `?{name.text}`" if self.fresh else None
            raise unknown("E0201", f"there is no size `{name.text}`", name.span, [*self.axes, *self.module.items], help)
        self.axes[name.text] = Axis(Size.of(Symbol(name.text)), name.text)
        return self.axes[name.text].size

    def size(self, node: s.Node) -> Size:
        match node:
            case s.Literal(_, int(value)) if not isinstance(value, bool):
                return Size.of(value)
            case s.Name():
                return self._size_named(node)
            case s.Fresh(span, name):
                if self.fresh is None:
                    raise error(
                        "E0306",
                        "`?` belongs only in a result or a claim",
                        span,
                        help=f"write `{name}`",
                        replacement=name,
                    )
                if name not in self.made:
                    known = self.axis_named(s.Name(span, name))
                    if known and (name not in self.axes or known.size.atom == Symbol(name)):
                        raise error("E0202", f"`{name}` already is a size, so `?{name}` needs another name", span)
                    self.made[name] = self.fresh(name)
                    self.axes[name] = Axis(Size.of(self.made[name]), name)
                return Size.of(self.made[name])
            case s.Unary(_, "-", operand):
                return -self.size(operand)
            case s.Binary(span, operator, left, right) if operator in sizes.CALLS or operator == "/":
                return combine(operator, self.size(left), self.size(right), span)
            case s.Call(span, s.Name(_, name), (s.Argument(None, left), s.Argument(None, right))) if name in SIZE_CALLS:
                return combine(name, self.size(left), self.size(right), span)
        note = "a size is made of whole numbers, dims and axes, with `+ - * / // %`, `cdiv`, `min` and `max`"
        raise error("E0402", f"`{node.span.text}` is not a size", node.span, note=note)

    def axis(self, node: s.Node) -> Axis:
        match node:
            case s.AnyAxes(span):
                if self.invents:
                    self.axes["..."] = Axis(Size.of(BLOCK))
                if "..." not in self.axes:
                    raise error("E0306", "`...` has no meaning here, as no parameter has it", span)
                return self.axes["..."]
            case s.NamedAxis(_, name, value):
                axis = Axis(self.axis(value).size, name.text)
                if not self.axis_named(name):  # Naming an axis like a dim or a generic does not change their sizes.
                    self.axes[name.text] = axis
                return axis
            case s.Fresh(_, text):
                return Axis(self.size(node), text)
        size = self.size(node)
        if sizes.at_least(-size, 1) or (size.constant or 0) >= 2**62:
            raise error("E0402", f"an axis cannot have the size {size.concrete()}", node.span)
        return Axis(size, node.text if isinstance(node, s.Name) else None)

    def shape(self, nodes: Sequence[s.Node]) -> tuple[Axis, ...]:
        if len(nodes) > limits.RANK.most:
            raise limits.RANK.exceeded(nodes[limits.RANK.most].span)
        if len(dots := [node for node in nodes if isinstance(node, s.AnyAxes)]) > 1:
            raise error("E0306", "a shape can have only one `...`", dots[1].span)
        return tuple(self.axis(node) for node in nodes)

    def alias_axes(self, alias: ShapeAlias) -> tuple[Axis, ...]:
        """Resolves a shape alias, which sees the dims of its own file and the generics of the function that uses it."""
        module, self.module, self._is_in_alias = self.module, alias.module, True
        try:
            return self.shape(alias.shape)
        finally:
            self.module, self._is_in_alias = module, False

    def _word(self, word: s.Name | s.Call, dtype: DType = DType.F32) -> DType | Domain | ShapeAlias | StructType:
        name = word if isinstance(word, s.Name) else word.callee
        nodes = [argument.value for argument in word.arguments] if isinstance(word, s.Call) else []
        entity = (
            self.dtypes.get(name.text) or DTYPES.get(name.text) or RANGES.get(name.text) or self.module.lookup(name)
        )
        wanted = len(entity.syntax.parameters) if isinstance(entity, Struct) else int(name.text == "Index")
        if name.text != "Index" and not isinstance(entity, DType | Range | ShapeAlias | Struct):
            if entity is not None or name.text in self.axes:
                help = (
                    f"a tensor with that one axis is `[{name.text}]`"
                    if entity is None or isinstance(entity, Size)
                    else None
                )
                raise error("E0206", f"`{name.text}` is not a type", name.span, help=help)
            torch_names = {each.torch_name: text for text, each in DTYPES.items()} | {"float": "f32", "int": "i64"}
            if ours := torch_names.get(name.text):
                raise error(
                    "E0104", f"that dtype is called `{ours}`", name.span, help=f"write `{ours}`", replacement=ours
                )
            if name.text == "Tensor":
                raise error(
                    "E0104", "a tensor's type is its shape", name.span, help="write it like `[b n]` or `f16[b n]`"
                )
            if name.text == "size":
                raise error("E0306", "only a whole parameter can be a `size`", name.span, help="write `int`")
            known = [*self.dtypes, *DTYPES, *RANGES, *self.module.items]
            help = f"a tensor's type is written like `[b n]`, after one of {' '.join(DTYPES)}"
            raise unknown("E0201", f"there is no type `{name.text}`", name.span, known, help)
        if len(nodes) != wanted:
            raise error("E0306", f"`{name.text}` takes {count(wanted, 'size')}, not {len(nodes)}", word.span)
        if isinstance(word, s.Call) and (keyword := next((a.keyword for a in word.arguments if a.keyword), None)):
            raise error("E0306", f"`{name.text}` takes its sizes by position", keyword.span)
        arguments = [self.axis(node).size for node in nodes]
        if isinstance(entity, Struct):
            with _blaming(word):
                return entity.instantiate(arguments, dtype)
        return entity if isinstance(entity, DType | Range | ShapeAlias) else Index(arguments[0])

    def written(self, node: s.Node) -> Written:
        if not isinstance(node, s.Type):
            raise error("E0306", "expected a tensor type", node.span)
        dtype, domain, axes = None, None, None
        for word in node.words:
            match self._word(word):
                case DType() as found if not (dtype or domain) and axes is None:
                    dtype = found
                case Range() | Index() as values if not domain and axes is None:
                    domain = values
                case ShapeAlias() as alias if axes is None and node.shape is None:
                    with _blaming(word):
                        axes = self.alias_axes(alias)
                case _:
                    note = "a tensor type is a dtype, a domain and a shape, in that order"
                    raise error("E0306", f"`{word.span.text}` cannot stand here", word.span, note=note)
        if isinstance(domain, Index) and dtype and dtype.kind is not Kind.INT:
            raise error("E0306", f"`Index` holds integers, not `{dtype}`", node.span)
        return Written(dtype, domain, axes if node.shape is None else self.shape(node.shape))

    def is_tensor(self, node: s.Node) -> bool:
        match node:
            case s.Type(_, (s.Name(_, text),), None) if text in _SCALARS:
                return False
            case s.Type(_, (*_, (s.Name() as name) | s.Call(callee=name))) if len(node.words) <= 2:
                return name.text in self.dtypes or not isinstance(self.module.lookup(name), Struct)
        return isinstance(node, s.Type)

    def type(self, node: s.Node, dtype: DType = DType.F32) -> Type:
        """Resolves a whole type. A tensor or a struct that names no dtype has `dtype`."""
        if isinstance(node, s.Tuple):
            return TupleType(limits.members((self.type(item, dtype) for item in node.items), node.span))
        assert isinstance(node, s.Type)
        if self.is_tensor(node):
            written = self.written(node)
            if written.axes is None:
                raise error(
                    "E0306", "this type needs a shape", node.span, help=f"write `{node.span.text}[]` for rank 0"
                )
            default = DType.I64 if isinstance(written.domain, Index) else dtype
            return TensorType(written.dtype or default, written.axes, written.domain)
        if node.span.text in _SCALARS:
            return ScalarType(_SCALARS[node.span.text])
        for word in node.words[:-1]:
            if not isinstance(named := self._word(word), DType):
                raise error("E0306", "only a dtype can stand before a struct's name", word.span)
            dtype = named
        struct = self._word(node.words[-1], dtype)
        assert isinstance(struct, StructType)
        if node.shape is None:
            return struct
        axes = self.shape(node.shape)
        if len(axes) != 1 or axes[0].is_block:
            raise error("E0306", "a list of structs has one length", node.span)
        return ListType(struct, axes[0].size)


def combine(operator: str, left: Size, right: Size, span: Span) -> Size:
    if operator in ("/", "//", "%", "cdiv") and right.constant == 0:
        raise error("E0402", "this size divides by zero", span)
    if operator != "/":
        return limits.check_size(sizes.CALLS[operator](left, right), span)
    if (quotient := sizes.divide_exactly(left, right)) is None:
        known = left.constant is not None and right.constant is not None
        message = f"`{left}` is not {'' if known else 'known to be '}a multiple of `{right}`"
        note = f"{left.constant} / {right.constant} leaves a remainder" if known else None
        raise error(
            "E0403",
            message,
            span,
            note=note,
            help="round down with `//`"
            + ("" if known else f", or declare the size as a product, like `g*{Axis(right)}`"),
        )
    return quotient
