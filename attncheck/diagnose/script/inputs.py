"""Source code that rebuilds the inputs of a call, with their strides, from torch alone."""

import base64
import math
import textwrap
import zlib
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from attncheck.attention.modifiers import score_mod
from attncheck.attention.options import OPTIONS
from attncheck.inputs import Call
from attncheck.inputs.layouts import FILLER

# Statements that set the named variable to a contiguous tensor like the one given; None where they cannot.
Recipe = Callable[[str, Tensor], str | None]

_MAX_LISTED = 64  # floats that are written as a list
_MAX_FILLED = 2**26  # elements; a larger allocation is mostly a gap that nothing touches
_DRAWN = ("q", "k", "v", "do", "bias", "k_new", "v_new")
# The attributes of a call that are written as their `repr`.
PLAIN_VALUES = (
    *("lengths", "return_lse", "is_causal", "scale", "softmax_scale", "dropout", "max_q_len", "max_kv_len"),
    "rotary_interleaved",
    *(name for name, option in OPTIONS.items() if option.kind == "number"),
)

_UNPACK = """
def unpack(text, dtype, *shape):
    data = bytearray(zlib.decompress(base64.b64decode(text)))
    return torch.frombuffer(data, dtype=dtype).view(shape).to(device, copy=True)
"""


def _sizes(x: Tensor) -> str:
    return ", ".join(map(str, x.shape))


def plain(name: str, x: Tensor) -> str | None:
    """Returns source that draws normal values."""
    if name not in _DRAWN or not x.is_floating_point() or not x.float().isfinite().all():
        return None
    return f"{name} = torch.randn({_sizes(x)}).to(device, {x.dtype})"


def imitation(name: str, x: Tensor) -> str | None:
    """Returns source for random values of the same sign and size, with the same first channel if that is constant."""
    if plain(name, x) is None or not x.numel():
        return plain(name, x)
    values = x.float().flatten(0, -2)
    values = values[(values != FILLER).any(-1)]  # unused slots
    if not values.numel() or (values == values[0, 0]).all():
        return f"{name} = torch.full(({_sizes(x)}), {float(x.flatten()[0])}).to(device, {x.dtype})"
    carrier = x.shape[-1] > 1 and bool((values[:, 0] == values[0, 0]).all()) and name in ("q", "k")
    rest = values[:, 1:] if carrier else values
    draw, typical = ("rand", math.sqrt(1 / 3)) if (rest >= 0).all() else ("randn", 1.0)
    factor = float(f"{float(rest.square().mean().sqrt()) / typical:.1g}")
    drawn = f"torch.{draw}({_sizes(x)})" + (f".mul({factor:g})" if factor != 1 else "")
    source = f"{name} = {drawn}.to(device, {x.dtype})"
    return source + (f"\n{name}[..., 0] = {float(values[0, 0])}" if carrier else "")


def exact(name: str, x: Tensor) -> str:
    if not x.numel():
        return f"{name} = torch.empty({_sizes(x)}, dtype={x.dtype}, device=device)"
    if x.ndim < 3 and name not in _DRAWN and (x.numel() <= _MAX_LISTED or not x.is_floating_point()):
        return f"{name} = torch.tensor({x.tolist()}, dtype={x.dtype}, device=device)"
    data = x.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    text = "\n".join(textwrap.wrap(base64.b64encode(zlib.compress(data)).decode(), 116))
    return f'{name} = unpack("""\n{text}""", {x.dtype}, {_sizes(x)})'


def inputs_source(call: Call, recipe: Recipe, read: Collection[str], keep: Collection[str] = ()) -> str:
    """Returns source that sets the call's tensors, and its options that are `read`. Tensors in `keep` stay exact."""
    lines: list[str] = []
    memories: dict[int, str] = {}
    views = [name for name in ("v", "v_new") if call.shared_kv and name in call.tensors()]
    tensors = {name: x for name, x in call.tensors().items() if name not in views}
    for name, x in tensors.items():
        lines += _tensor(name, x.detach(), exact if name in keep else recipe, memories)
    lines += [f"{name} = {name}.detach().requires_grad_()" for name, x in tensors.items() if x.requires_grad]
    lines += [f"{name} = k{name[1:]}[..., :{call.v.shape[-1]}]" for name in views]
    lines += [f"{name} = {getattr(call, name)!r}" for name in PLAIN_VALUES if name in read]
    others = {**OPTIONS, **vars(call)}.keys() - set(PLAIN_VALUES)
    absent = sorted(name for name in others if name in read and getattr(call, name) is None)
    lines += [" = ".join([*absent, "None"])] if absent else []
    if "predicate" in read and call.predicate is not None:
        shape = (len(call.lengths), call.q.shape[-2], call.max_q_len, call.max_kv_len)
        lines.append(f"predicate = lambda b, h, i, j: mask.expand{shape}[b, h, i, j]")
    if call.score_mod is not None:
        lines.append(score_mod.definition(call.case))
    source = "\n".join([f"device = {call.q.device.type!r}", "torch.manual_seed(0)", *lines])
    return f"import base64\nimport zlib\n\n{_UNPACK}\n\n{source}" if "unpack(" in source else source


def _tensor(name: str, x: Tensor, recipe: Recipe, memories: dict[int, str]) -> list[str]:
    """Returns lines that make one tensor: in its memory order if that gives its strides, or else in a buffer."""
    shape = tuple(x.shape)
    x = x[tuple(slice(None) if step else slice(1) for step in x.stride())] if x.numel() else x
    expand = [f"{name} = {name}.expand{shape}"] if x.shape != shape else []

    def values(like: Tensor) -> str:
        return recipe(name, like) or exact(name, like)

    size = x.untyped_storage().nbytes() // x.element_size()
    if size == x.numel() or not x.numel():
        if _is_dense(x):
            return [values(x), *expand]
        if x.ndim == 4 and _is_dense(x.transpose(1, 2)):
            return [values(x.transpose(1, 2)), f"{name} = {name}.transpose(1, 2)", *expand]
    lines = [values(x)]
    if (address := x.untyped_storage().data_ptr()) not in memories:
        memories[address] = f"{name}_memory"
        filler = FILLER if x.is_floating_point() else 1
        made = f"full(({size},), {filler}" if size <= _MAX_FILLED else f"empty({size}"
        lines.append(f"{name}_memory = torch.{made}, dtype={x.dtype}, device=device)")
    view = f"{memories[address]}.as_strided({name}.shape, {x.stride()}, {x.storage_offset()})"
    return [*lines, f"{name} = {view}.copy_({name})", *expand]


def _is_dense(x: Tensor) -> bool:
    """Returns whether x is contiguous even along axes of size 1, which `is_contiguous` ignores and a kernel may not."""
    return x.stride() == torch.empty(x.shape, device="meta").stride()
