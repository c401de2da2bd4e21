"""Which of a model's modules are linear layers, that LoRA can adapt or a quantized layer can replace."""

from __future__ import annotations

from typing import Any

import torch

from ..compat import TorchDispatchMode

_ROWS = 2
_OPS_OF_A_PRODUCT = frozenset({"_to_copy", "_unsafe_view", "add", "add_", "addmm", "mm"})


def linear_layers(model: Any) -> dict[str, Any]:
    """By path, all but the head. GPT-2's `Conv1D` is a linear layer with its weight transposed."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    # PyTorch's attention reads the weight of its last layer, and never calls it.
    uncalled = {id(part.out_proj) for part in model.modules() if isinstance(part, torch.nn.MultiheadAttention)}
    return {
        path: module
        for path, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and path
        and module is not head
        and id(module) not in uncalled
    }


def has_own_forward(layer: Any) -> bool:
    return isinstance(layer, torch.nn.Linear) and type(layer).forward is not torch.nn.Linear.forward


def can_be_adapted(layer: Any) -> bool:
    """An adapter adds to the layer's result. A subclass may return something else, as Llama 4's router does."""
    return not has_own_forward(layer) or _ops_of(layer) is not None


def is_only_a_product(layer: Any) -> bool:
    """So that a stand-in leaves out none of its memory."""
    return not has_own_forward(layer) or ((ops := _ops_of(layer)) is not None and ops <= _OPS_OF_A_PRODUCT)


def _ops_of(layer: Any) -> set[str] | None:
    """What it runs other than views, or None if it does not map rows to rows as a linear layer does."""
    state = {name: tensor.to("meta") for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}
    rows = torch.empty(_ROWS, layer.in_features, dtype=layer.weight.dtype, device="meta")
    try:
        with torch.no_grad(), _OpNames() as seen:
            result = torch.func.functional_call(layer, state, (rows,))
    except Exception:  # its forward takes other arguments
        return None
    return seen.names if isinstance(result, torch.Tensor) and result.shape == (_ROWS, layer.out_features) else None


class _OpNames(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))
