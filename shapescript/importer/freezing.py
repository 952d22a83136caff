"""Passes a compiled model's parameters and buffers as frozen tensors, for `options={"freeze": True}`.

Their owner has promised not to change them, so they are not copied. One graph may serve several instances of a model,
so each call looks its own weights up. A change that PyTorch has counted, such as `load_state_dict`'s, is still seen.
"""

from __future__ import annotations

import weakref

import torch
from torch import fx
from torch._guards import TracingContext

from shapescript.runtime.call.frozen import Frozen
from shapescript.runtime.freezing import freeze

# By the `id` of a living weight: its address and version when it was frozen, and what is passed in its place.
_frozen: dict[int, tuple[tuple[int, int], Frozen]] = {}


def weights_of(graph: fx.Graph) -> set[fx.Node]:
    """The inputs of the graph that is being compiled that belong to a module, and that the graph does not update."""
    described, inputs = TracingContext.get().fw_metadata, graph.find_nodes(op="placeholder")
    if described is None:
        return set()
    return {inputs[i] for i in described.static_input_indices if not described.input_info[i].mutates_data}


def as_frozen(weight: torch.Tensor, order: list[int]) -> Frozen:
    """Gives a weight with its axes in the `order` in which they lie in memory."""
    state = weight.data_ptr(), 0 if weight.is_inference() else weight._version
    found = _frozen.get(id(weight))
    if found is None or found[0] != state:
        data = weight.detach().permute(order)
        if found is None:
            weakref.finalize(weight, _frozen.pop, id(weight))
        # A weight that is mapped from a safetensors file may start at any byte.
        is_plain = data.is_contiguous() and data.data_ptr() % data.itemsize == 0
        found = _frozen[id(weight)] = state, Frozen(data) if is_plain else freeze(data)
    return found[1]
