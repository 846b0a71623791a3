"""Builds xformers' `attn_bias`, whose class says how keys are stored and which of them are hidden."""

from typing import Any

from torch import Tensor

from attncheck.errors import Unsupported
from attncheck.inputs import Call

# Storage to (causal alignment, whether there is a window) to class.
_CLASSES: dict[str, dict[tuple[str, bool], str]] = {
    "dense": {
        ("none", True): "LocalAttentionFromBottomRightMask",
        ("top_left", False): "LowerTriangularMask",
        ("bottom_right", False): "LowerTriangularFromBottomRightMask",
        ("bottom_right", True): "LowerTriangularFromBottomRightLocalAttentionMask",
    },
    "packed": {
        ("top_left", False): "BlockDiagonalCausalMask",
        ("top_left", True): "BlockDiagonalCausalLocalAttentionMask",
        ("bottom_right", False): "BlockDiagonalCausalFromBottomRightMask",
        ("bottom_right", True): "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    },
    "padded": {
        ("none", True): "BlockDiagonalLocalAttentionPaddedKeysMask",
        ("bottom_right", False): "BlockDiagonalCausalWithOffsetPaddedKeysMask",
        ("bottom_right", True): "BlockDiagonalCausalLocalAttentionPaddedKeysMask",
    },
    "gappy": {
        ("none", True): "BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask",
        ("bottom_right", False): "BlockDiagonalCausalWithOffsetGappyKeysMask",
    },
    "paged": {
        ("bottom_right", False): "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask",
        ("bottom_right", True): "PagedBlockDiagonalCausalLocalPaddedKeysMask",
    },
}


def make_bias(classes: Any, call: Call, q: Tensor) -> Any:
    """Returns the call's `attn_bias`.

    `classes` is the library's module of that name, and `q` the queries as it gets them.
    """
    if call.bias is not None:
        return _tensor_bias(classes, call, call.bias, q)
    sequences = _sequences(classes, call)
    left, right = call.window
    local = left >= 0 or (right >= 0 and not call.is_causal)
    if not call.is_causal and not local:
        return sequences
    table = _CLASSES["paged" if call.case.paged else call.case.storage]
    aligned = all(queries == keys for queries, keys in call.lengths) and call.is_causal
    name = table.get((call.causal, local)) or (table.get(("bottom_right", local)) if aligned else None)
    if name is None or not hasattr(classes, name) or (not call.is_causal and min(left, right) < 0):
        raise Unsupported("has no bias class for this mask with this storage")
    fields = dict(vars(sequences)) if sequences else {}
    if local:  # the size of a causal window counts the diagonal
        fields |= {"_window_size": left + 1} if call.is_causal else {"window_left": left, "window_right": right}
    return getattr(classes, name)(**fields)


def _tensor_bias(classes: Any, call: Call, bias: Tensor, q: Tensor) -> Any:
    top_left = call.causal == "top_left" or call.q.shape[1] == call.k.shape[1]
    if call.case.storage != "dense" or call.case.windowed or (call.is_causal and not top_left):
        raise Unsupported("a bias tensor needs dense storage, and combines only with a top-left causal mask")
    bias = bias.expand(q.shape[0], call.q.shape[2], q.shape[1], -1).unflatten(1, q.shape[2:-1])
    return classes.LowerTriangularMaskWithTensorBias(bias) if call.is_causal else bias


def _sequences(classes: Any, call: Call) -> Any:
    """Returns the bias that only separates the sequences, or None for dense storage."""
    if call.case.storage == "dense":
        return None
    queries, keys = (list(lens) for lens in zip(*call.lengths, strict=True))
    device = call.q.device
    if call.page_table is not None:
        paged = classes.PagedBlockDiagonalPaddedKeysMask
        return paged.from_seqlens(queries, keys, call.page_table, call.k.shape[1], device=device)
    if call.kv_starts is not None:
        starts = [*call.kv_starts.tolist(), len(call.k)]
        return classes.BlockDiagonalGappyKeysMask.from_seqlens(queries, starts, keys, device=device)
    if call.case.storage == "padded":
        return classes.BlockDiagonalPaddedKeysMask.from_seqlens(queries, call.k.shape[1], keys, device=device)
    return classes.BlockDiagonalMask.from_seqlens(queries, keys, device=device)
