"""Imports a program of `torch.export` as a file of source and its weights."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from shapescript import api
from shapescript.dialect.recursion import deep_recursion
from shapescript.frontend.formatter import format_source
from shapescript.frontend.source import Source
from shapescript.importer import decompositions, generalising, hierarchy, recurrent, spelling, standard, structs
from shapescript.importer.errors import UnsupportedError
from shapescript.importer.spelling import Unsupported
from shapescript.importer.symbols import Symbols, expression
from shapescript.importer.terms import Draft
from shapescript.importer.translation import value_of
from shapescript.runtime.atomic import write_whole

_LIBRARY = (*structs.STANDARD, *standard.FUNCTIONS, *recurrent.LIBRARY)
_ASSERTIONS = ("aten._assert", "aten.sym_constrain_range", "aten._functional_")


class ImportedModel:
    """A PyTorch model as ShapeScript. It is called as the model is, and shares the model's tensors.

    `source` is the text of the file, `module` is that file opened, and `weights` is the value of its struct `Model`.
    """

    def __init__(self, source: str, weights: Any, program: ExportedProgram) -> None:
        self.source, self.weights = source, weights
        self._structures = program.call_spec
        specs = program.graph_signature
        self._inputs = [spec.arg for spec in specs.input_specs if spec.kind is InputKind.USER_INPUT]
        self._outputs = [spec.arg for spec in specs.output_specs]

    @functools.cached_property
    def module(self) -> ModuleType:
        return api.compile(self.source)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        order = self._structures.in_spec.child(1).context
        ordered = {name: keywords[name] for name in order if name in keywords} | keywords
        leaves, structure = pytree.tree_flatten((arguments, ordered))
        if structure != self._structures.in_spec:
            count = self._structures.in_spec.child(0).num_children
            raise TypeError(
                f"the model was imported for {count} positional arguments and the keywords {order}, each nested as in the example"
            )
        given = []
        for spec, leaf in zip(self._inputs, leaves, strict=True):
            if not hasattr(spec, "value"):
                given.append(leaf)
            elif isinstance(leaf, torch.Tensor) or leaf != spec.value:
                raise ValueError(f"the model was imported for `{spec.name}` = {spec.value!r}, not {leaf!r}")
        found = self.module.forward(*given, *[self.weights] * bool(self.weights))
        results = iter(found if isinstance(found, tuple) else [found])
        values = [spec.value if hasattr(spec, "value") else next(results) for spec in self._outputs]
        return pytree.tree_unflatten(values, self._structures.out_spec)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `model.ss` and `model.safetensors`. `path` is the first of them, or the folder for both."""
        file = Path(path) if Path(path).suffix == ".ss" else Path(path, "model.ss")
        file.parent.mkdir(parents=True, exist_ok=True)
        if self.weights:
            api.save_weights(file.with_suffix(".safetensors"), self.weights, self.module.Model)
        write_whole(file, self.source.encode())


def _weights(program: ExportedProgram) -> tuple[dict[fx.Node, structs.Path], dict[structs.Path, torch.Tensor]]:
    """The weights that the graph reads. Tied ones are one tensor, under the first of their keys."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    stored: dict[str, Any] = {**program.state_dict, **program.constants}
    paths, tensors, first = {}, {}, dict[object, structs.Path]()
    for spec in program.graph_signature.input_specs:
        if isinstance(tensor := stored.get(spec.target or ""), torch.Tensor):
            own = tuple(str(spec.target).split("."))
            place = tensor.data_ptr() or own if tensor.layout is torch.strided else own
            path = first.setdefault((place, tensor.dtype, tensor.shape, tensor.stride()), own)
            if (node := nodes[spec.arg.name]).users:
                node.meta["is_weight"], paths[node], tensors[path] = True, path, tensor
    return paths, {path: tensors[path] for path in first.values() if path in tensors}


def _refusals(program: ExportedProgram) -> list[str]:
    found = []
    for spec in program.graph_signature.output_specs:
        if spec.kind is not OutputKind.USER_OUTPUT:
            hint = "; call `model.eval()` first" * (spec.kind is OutputKind.BUFFER_MUTATION)
            found.append(f"the model changes `{spec.target}` in place{hint}")
    tensors = [x for x in program.graph.output_node().all_input_nodes if isinstance(value_of(x), torch.Tensor)]
    if len(tensors) < len(program.graph.output_node().all_input_nodes) or not tensors:
        found.append("the model must return tensors, and no number that it computes")
    return found


def _name_sizes(symbols: Symbols, inputs: Sequence[fx.Node], dynamic_shapes: Any) -> None:
    """A size takes the name of its `torch.export.Dim`, if that was given one."""
    for node in inputs:
        for size in value_of(node).shape:
            symbols.known |= expression(size).free_symbols
    given = dynamic_shapes if isinstance(dynamic_shapes, Mapping) else dict(enumerate(dynamic_shapes or ()))
    for position, node in enumerate(inputs):
        dims = given.get(node.name, given.get(position)) or ()
        dims = dims if isinstance(dims, Mapping) else dict(enumerate(dims)) if isinstance(dims, Sequence) else {}
        for axis, size in enumerate(value_of(node).shape):
            name = getattr(dims.get(axis), "__name__", "")
            if (expr := expression(size)).is_Symbol:
                symbols.name(expr, spelling.identifier(name) if name.isidentifier() else None)


@deep_recursion()
def _write(program: ExportedProgram, dims: Mapping[str, int], dynamic_shapes: Any) -> tuple[str, Any]:
    paths, tensors = _weights(program)
    header = "".join(f"dim {name} = {value}\n" for name, value in dims.items())
    symbols = Symbols(draft := Draft(whole_header := f"from std.nn import {', '.join(_LIBRARY)}\n{header}"))
    draft.symbols |= {"layer", "Model", "forward"}
    user = {spec.arg.name for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT}
    given = [node for node in program.graph.find_nodes(op="placeholder") if node.name in user]
    inputs = [node for node in given if isinstance(value_of(node), torch.Tensor)]
    problems = _refusals(program)
    problems += [
        f"the input `{x.name}` is a number that varies" for x in given if isinstance(value_of(x), torch.SymInt)
    ]
    _name_sizes(symbols, inputs, dynamic_shapes)

    def is_written(node: fx.Node) -> bool:
        is_number = isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
        is_read = node.target is torch.ops.aten._local_scalar_dense.default
        return (
            node.op == "call_function" and (is_read or not is_number) and not str(node.target).startswith(_ASSERTIONS)
        )

    nodes = list(filter(is_written, program.graph.nodes))
    classes = {path: kind for node in nodes for _, path, kind in hierarchy.module_stack(node)}
    try:
        root = structs.declare_structs(draft, tensors, classes)
    except Unsupported as problem:
        raise UnsupportedError([*problems, f"a weight cannot be stored: {problem}"]) from None
    functions = hierarchy.Hierarchy(symbols, root, paths)
    functions.problems += problems
    results = [x for x in pytree.tree_leaves(program.graph.output_node().args) if isinstance(x, fx.Node)]
    functions.write_main(hierarchy.group_calls(nodes, hierarchy.ModuleCall((), "")), inputs, results)
    if functions.problems:
        raise UnsupportedError(functions.problems)
    items = "\n".join(generalising.generalise(whole_header, draft.items, draft.wanted, dims, draft.comments).values())
    used = set(re.findall(r"(?<![\w.])\w+\b(?!:)", re.sub("#.*", "", items)))
    imports = ", ".join(name for name in _LIBRARY if name in used)
    text = f"from std.nn import {imports}\n\n" * bool(imports) + f"{header}\n{items}"
    return format_source(Source("model.ss", text)), root.value()


def import_program(
    program: ExportedProgram, settings: Mapping[str, object] | None = None, dynamic_shapes: Any = None
) -> ImportedModel:
    """`settings` are a model's own names for its sizes, such as the attributes of its configuration."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of what it does itself here.
        program = program.run_decompositions(decompositions.table() | recurrent.DECOMPOSITIONS)
    # A check of a tensor's dtype or device would count as a use of it.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    dims = structs.choose_dims(list(_weights(program)[1].values()), settings or {})
    try:
        return ImportedModel(*_write(program, dims, dynamic_shapes), program)
    except UnsupportedError:
        if not dims:
            raise
    # The checker warns where the graph rests on two dims being equal. Plain numbers are always right.
    return ImportedModel(*_write(program, {}, dynamic_shapes), program)


def import_module(model: torch.nn.Module, arguments: Any, dynamic_shapes: Any, keywords: Any) -> ImportedModel:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"`from_torch` takes a `torch.nn.Module`, not {type(model).__name__}")
    arguments = (arguments,) if isinstance(arguments, torch.Tensor) else tuple(arguments)
    has_loops = any(isinstance(each, torch.nn.RNNBase) for each in model.modules())
    with recurrent.KeepingLoops() if has_loops else contextlib.nullcontext():
        program = torch.export.export(model, arguments, keywords and dict(keywords), dynamic_shapes=dynamic_shapes)
    settings = vars(model) | getattr(getattr(model, "config", None), "__dict__", {})
    return import_program(program, settings, dynamic_shapes)
