"""A tensor that cannot change, so that compiled code may keep what it computes from it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from shapescript.runtime import _core
from shapescript.runtime.call.libraries import is_tensor, library_of


class Frozen:
    """Stands for a tensor or an array in a call. `shapescript.freeze` makes these."""

    __slots__ = ("__weakref__", "_data", "_is_kept")

    def __init__(self, data: Any, is_mapped: bool = False) -> None:
        """`data` is contiguous, and nothing may write to it from now on. If it `is_mapped`, a file holds its bytes."""
        library = library_of(data)
        self._data, self._is_kept = data, library.device(data) == "cpu" and data.nbytes > 0
        if self._is_kept:  # The core knows a tensor by its address, which an earlier one may have had.
            _core.forget(address := library.place(data)[0])
            weakref.finalize(self, _core.forget, address)
            if is_mapped:
                _core.note_mapped(address, data.nbytes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._data.shape)

    @property
    def dtype(self) -> Any:
        return self._data.dtype

    @property
    def device(self) -> str:
        return str(library_of(self._data).device(self._data))

    def thaw(self) -> Any:
        """Gives a copy that can be changed."""
        return self._data.clone() if is_tensor(self._data) else self._data.copy()

    def __repr__(self) -> str:
        return f"<frozen {library_of(self._data).dtype_name(self._data)}[{' '.join(map(str, self.shape))}]>"

    def __deepcopy__(self, memo: object) -> Frozen:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.thaw(),)


def unwrapped(leaves: Iterable[Any]) -> tuple[Any, ...]:
    """Gives the leaves with the tensor of each frozen one in its place. Those are only to be read."""
    return tuple([leaf._data if type(leaf) is Frozen else leaf for leaf in leaves])
