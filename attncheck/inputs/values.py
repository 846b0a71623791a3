"""The value families. Each starts from normal q, k, v and dO in float32, shaped (B, S, H, D), and reshapes them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.attention.random import Draw
from attncheck.cases import Case
from attncheck.errors import UsageError
from attncheck.inputs.tensor_files import load_tensors
from attncheck.loading import located

_CARRIER = 16.0  # the constant factor in the channel that shifts logits
_FP16_DOT_LIMIT = 2.0**15  # plain fp16 attention overflows if an unscaled score passes 65,504
_VOCABULARY = 6  # distinct rows in the `repeated` family


@dataclass
class Values:
    case: Case
    draw: Draw
    q: Tensor
    k: Tensor
    v: Tensor
    do: Tensor

    def positions(self, x: Tensor) -> Tensor:
        """Returns the positions of x's rows as (S, 1), which broadcasts against one of its channels."""
        return torch.arange(x.shape[1], device=x.device)[:, None]

    def factor_for(self, logit: float, partner: float = _CARRIER) -> float:
        """Returns a number that is exact in every dtype, and whose scaled product with `partner` is near `logit`."""
        scale = 1 / math.sqrt(self.case.dim) if self.case.scale is None else self.case.scale
        dot = logit / (scale or 1.0)
        if self.case.dtype == "fp16":
            dot = math.copysign(min(abs(dot), _FP16_DOT_LIMIT), dot)
        mantissa, exponent = math.frexp(dot / partner)
        return math.ldexp(round(mantissa * 8) / 8, exponent)

    def shift_logits(self, logit: float) -> None:
        self.q[..., 0], self.k[..., 0] = _CARRIER, self.factor_for(logit)


def _normal3(x: Values) -> None:
    for tensor in (x.q, x.k, x.v):
        tensor *= 3


def _uniform(x: Values) -> None:
    """All values are positive, so sums grow with their length, and short accumulators and wrong denominators show."""
    x.q, x.k, x.v, x.do = (x.draw.uniform(name, *getattr(x, name).shape) for name in ("q", "k", "v", "do"))


def _peaked(x: Values) -> None:
    """Each query leans towards one key, by about 8 in the logit."""
    if x.case.kv_len:
        favourite = x.draw.integers("favourite", x.case.kv_len, x.case.q_len)
        x.q += x.k[:, favourite].repeat_interleave(x.case.group, 2) * (8 / math.sqrt(x.case.dim))


def _outliers(x: Values) -> None:
    """One channel in 16 is far larger than the rest, as in trained models."""
    for tensor, gain in ((x.q, 3), (x.k, 6), (x.v, 16)):
        tensor[..., ::16] *= gain


def _large(x: Values) -> None:
    """Rows take turns at logits that overflow exp and tanh, and that lie below the usual finite mask values."""
    partner = 8 * _CARRIER
    factors = [x.factor_for(logit, partner) for logit in (96, -1024, 1024, -16384)]
    x.q[..., 0] = x.q.new_tensor(factors)[x.positions(x.q) % len(factors)]
    x.k[..., 0] = partner


def _huge(x: Values) -> None:
    """Two rows in three have logits near ±16,384, and one channel of V in eight stays far from 0.

    Rounding may give such a row any weights, but a mean of V cannot come near 0 in those channels.
    """
    partner = 8 * _CARRIER
    factors = [x.factor_for(logit, partner) for logit in (-16384, 0, 16384)]
    x.q[..., 0] = x.q.new_tensor(factors)[x.positions(x.q) % len(factors)]
    x.k[..., 0] = partner
    x.v[..., ::8] += 16


def _rising(x: Values) -> None:
    """Logits climb by 24 along the keys, so every tile brings a new maximum."""
    x.q[..., 0] = _CARRIER
    x.k[..., 0] = x.positions(x.k).float() * (x.factor_for(24) / max(x.case.kv_len, 1))


def _sink(x: Values) -> None:
    """The first key takes half of each row or more; the rest is a long tail of tiny probabilities that add up."""
    x.q *= 0.5
    x.q[..., 0], x.k[..., 0] = _CARRIER, 0
    x.k[:, :1] = 0
    x.k[:, :1, :, 0] = x.factor_for(0.7 * x.case.kv_len.bit_length())
    x.v[:, 1:] += 2


def _equal_keys(x: Values) -> None:
    x.k = x.k[:, :1].expand_as(x.k).clone()


def _repeated(x: Values) -> None:
    """There are only a few distinct tokens, so that rounding errors repeat instead of cancelling."""
    queries, keys = (x.draw.integers("token", min(_VOCABULARY, n), n) for n in (x.case.q_len, x.case.kv_len))
    x.q, x.do, x.k, x.v = x.q[:, queries], x.do[:, queries], x.k[:, keys], x.v[:, keys]


def _one_hot(x: Values, sign: int = 1) -> None:
    """Q is 0 and V and dO are one-hot, so the output counts the visible keys. Each head starts at another channel.

    With `sign` -1, the keys that share a channel alternate in sign and cancel, so one lost key shows among thousands.
    """

    def rows(like: Tensor) -> Tensor:
        batch, _, heads, channels = like.shape
        first = torch.arange(batch * heads, device=like.device).view(batch, 1, heads)
        position = x.positions(like) + first  # (B, S, H)
        value = torch.where(position // channels % 2 == 0, 1, sign).to(like.dtype)
        return torch.zeros_like(like).scatter_(-1, (position % channels)[..., None], value[..., None])

    x.q, x.v, x.do = torch.zeros_like(x.q), rows(x.v), rows(x.do)


def _from_file(x: Values) -> None:
    """Reads a model's q, k and v, stored as (B, S, H, D), and crops or repeats them to the case's shape."""
    stored = load_tensors(located(x.case.values))
    for name in "qkv":
        if name not in stored or stored[name].ndim != 4 or not stored[name].numel():
            raise UsageError(f"{x.case.values}: needs a tensor {name!r} shaped (batch, sequence, head, dim)")
        tensor = stored[name].float()
        for axis, size in enumerate(getattr(x, name).shape):
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
        setattr(x, name, tensor.to(x.draw.device))


FAMILIES: dict[str, Callable[[Values], None]] = {
    "normal": lambda x: None,
    "normal3": _normal3,
    "uniform": _uniform,
    "peaked": _peaked,
    "outliers": _outliers,
    "low": lambda x: x.shift_logits(-16),  # far below a padding key's 0, yet still resolved by bf16 scores
    "negative": lambda x: x.shift_logits(-128),  # exp underflows in float32 unless the maximum is subtracted
    "large": _large,
    "huge": _huge,
    "rising": _rising,
    "sink": _sink,
    "equal_keys": _equal_keys,
    "repeated": _repeated,
    "one_hot": _one_hot,
    "alternating": lambda x: _one_hot(x, sign=-1),
}


def _share_keys_and_values(x: Values) -> None:
    """Makes V the leading channels of K. The channel that shifts the logits goes last, where V may not reach it."""
    x.q, x.k = x.q.flip(-1), x.k.flip(-1)
    if x.case.values in ("one_hot", "alternating"):  # these are about V, and K does not matter since Q is 0
        x.k[..., : x.case.v_dim] = x.v
    x.v = x.k[..., : x.case.v_dim].clone()


def draw_values(case: Case, draw: Draw) -> Values:
    queries, keys = (case.batch, case.q_len, case.heads), (case.batch, case.kv_len, case.kv_heads)
    shapes = {"q": (*queries, case.dim), "k": (*keys, case.dim), "v": (*keys, case.v_dim), "do": (*queries, case.v_dim)}
    values = Values(case, draw, **draw.normals(shapes))
    FAMILIES.get(case.values, _from_file)(values)
    if case.shared_kv:
        _share_keys_and_values(values)
    return values


def rows_are_independent(case: Case) -> bool:
    """Returns whether the rows' scores differ enough for their rounding errors to be unrelated."""
    spread_out = case.scale is None or abs(case.scale) * math.sqrt(case.dim) >= 0.5
    shared = "broadcast" in (case.layout, case.do_layout)
    return case.values in ("normal", "normal3") and case.dim >= 16 and spread_out and not shared
