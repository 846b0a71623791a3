"""Observes the gradients that flow through one call, and only through that call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from attncheck.judge.storing import snapshot

Gradients = Sequence[Tensor | None]


class _Tap(torch.autograd.Function):
    """Passes tensors through unchanged and uncopied, and shows their gradients to a listener."""

    @staticmethod
    def forward(ctx: Any, listener: Callable[[Gradients], None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.listener = listener
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        ctx.listener(gradients)
        return None, *gradients


class GradientTap:
    """Stands before and after a call. In the first backward through both, it calls `on_gradients`.

    That gets "do" and the inputs' gradients by their keys, or None if a result besides the output had a gradient.
    """

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self.on_gradients: Callable[[dict[str, Tensor] | None], None] | None = None
        self._forms = {key: (x.shape, x.dtype) for key, x in inputs.items()}
        self._do: Tensor | None = None
        self._has_others = False
        self.inputs = dict(zip(inputs, _Tap.apply(self._at_inputs, *inputs.values()), strict=True))

    def after(self, result: Any) -> Any:
        """Returns the call's result, tapped. Its first tensor is the output, and requires grad."""
        self.inputs = {}  # the graph refers to this object, which must not keep the graph alive in turn
        leaves, structure = tree_flatten(result)
        places = [index for index, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        for index, x in zip(places, _Tap.apply(self._at_results, *(leaves[index] for index in places)), strict=True):
            leaves[index] = x
        return tree_unflatten(leaves, structure)

    def _at_results(self, gradients: Gradients) -> None:
        do, *others = gradients
        self._has_others = any(x is not None and bool(x.any()) for x in others)
        self._do = None if do is None or self.on_gradients is None else snapshot(do)

    def _at_inputs(self, gradients: Gradients) -> None:
        if self.on_gradients is None or (self._do is None and not self._has_others):
            return
        # Autograd says None for an input that the output does not depend on, which is a claim that it is zero.
        found = {
            key: torch.zeros(shape, dtype=dtype) if x is None else x.detach()
            for (key, (shape, dtype)), x in zip(self._forms.items(), gradients, strict=True)
        }
        listener, do, self.on_gradients, self._do = self.on_gradients, self._do, None, None
        listener(None if do is None or self._has_others else found | {"do": do})
