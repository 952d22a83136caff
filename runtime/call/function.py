"""A ShapeScript function as Python sees it. Every backend takes its arguments apart and builds its result here."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Sequence
from typing import Any

from shapescript.runtime.call import seeds
from shapescript.runtime.call.defaults import fill_defaults, has_defaults
from shapescript.runtime.call.frozen import Frozen, unwrapped
from shapescript.runtime.call.slots import Subject
from shapescript.runtime.errors import DTypeError
from shapescript.runtime.ssx.specs import FunctionSpec, ParameterSpec, TensorSpec, leaves_of
from shapescript.runtime.values import Misfit, flatten, nest, struct_classes


def _python_signature(parameters: Sequence[ParameterSpec]) -> inspect.Signature:
    """As near as Python allows: it has no parameter called `lambda`, and no required one after an optional one."""
    listed, names = list[inspect.Parameter](), [p.name for p in parameters]
    for i, p in enumerate(parameters):
        name = p.name
        while keyword.iskeyword(name) or (name != p.name and name in names):
            name += "_"
        default = p.default if all(later.default is not None for later in parameters[i:]) else inspect.Parameter.empty
        listed.append(
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=p.spec.text)
        )
    return inspect.Signature(listed)


class BaseFunction:
    """A subclass gives `_run`, which takes the leaves of the arguments and gives those of the result."""

    # What `pickle` stores. Without it, the function is found by its name in its module.
    _reduced: tuple[Any, ...] | None = None
    _digest: str | None = None  # of its module's text and options
    _source: tuple[Any, bool] | None = (
        None  # From a `.ss` file: what gives its checked module, and whether values are checked.
    )

    def __init__(self, spec: FunctionSpec, devices: Sequence[str]) -> None:
        self._spec, self._devices = spec, devices
        classes = struct_classes(spec.result)  # They are made now, as `torch.compile` cannot trace the making of one.
        self._struct_class = lambda name, fields: classes[name, fields]
        self._takes_tensors = any(isinstance(x, TensorSpec) for p in spec.parameters for x in leaves_of(p.spec))
        self._has_defaults = has_defaults([p.spec for p in spec.parameters])
        self._gives_value = spec.result.text != "()"
        self.__name__ = self.__qualname__ = spec.name
        self.__doc__ = spec.doc
        self.__signature__ = _python_signature(spec.parameters)
        self._python_names = list(self.__signature__.parameters)

    def __repr__(self) -> str:
        return f"<shapescript function {self._spec.name}{self.__signature__}>"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._assemble(self._run(self._flatten(arguments, keywords)))

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._reduced or self._spec.name

    def __deepcopy__(self, memo: object) -> BaseFunction:
        return self

    def _bind(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """Gives one value for each parameter."""
        name, parameters = self._spec.name, self._spec.parameters
        if len(arguments) > len(parameters):
            raise TypeError(f"{name}() takes {len(parameters)} arguments but {len(arguments)} were given")
        values = list(arguments)
        for p, python_name in zip(parameters[len(values) :], self._python_names[len(values) :], strict=True):
            key = p.name if p.name in keywords else python_name
            if key not in keywords and p.default is None:
                raise TypeError(f"{name}() is missing the argument '{p.name}'")
            values.append(keywords.pop(key, p.default))
        for key in keywords:
            problem = "two values for" if key in self._python_names else "an unexpected keyword"
            raise TypeError(f"{name}() got {problem} argument '{key}'")
        return values

    def _flatten(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """Gives the leaves of a call. If the function draws random numbers, the last is a new seed."""
        function, misfit = self._spec, None
        leaves: list[Any] = []
        if keywords or len(arguments) != len(function.parameters):
            arguments = self._bind(arguments, keywords)
        for p, value in zip(function.parameters, arguments, strict=True):
            start = len(leaves)
            try:
                flatten(p.spec, value, leaves)
            except Misfit as error:
                misfit = error
            if misfit is not None:
                Subject.argument(function, p).fail(misfit.kind, p.name + misfit.path, misfit.problem)
            if p.is_mutable and Frozen in map(type, leaves[start:]):
                Subject.argument(function, p).fail(DTypeError, p.name, "is `mut`, so it cannot be frozen")
        if self._has_defaults:
            fill_defaults([p.spec for p in function.parameters], leaves)
        if function.is_random:
            leaves.append(seeds.draw(unwrapped(leaves) if self._takes_tensors else (), self._devices))
        return tuple(leaves)

    def _run(self, leaves: tuple[Any, ...]) -> Sequence[Any]:
        raise NotImplementedError

    def _assemble(self, results: Sequence[Any]) -> Any:
        return nest(self._spec.result, iter(results), self._struct_class) if self._gives_value else None
