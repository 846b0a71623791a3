"""Flash attention in plain torch, in steps small enough that a fault or another rounding overrides one of them.

Values are held in float32 and rounded wherever a GPU kernel would round them. All heads and rows advance together, one
tile of keys at a time. It shares no code with the reference.
"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.inputs import Call, Outputs
from attncheck.selftest.loading import rounded
from attncheck.selftest.scoring import Scorer, tile_of


class Partial(NamedTuple):
    """Holds the result of attention over some of the keys."""

    out: Tensor  # (B, H, R, Dv)
    lse: Tensor  # (B, H, R, 1); -inf in rows that saw no key


def finite_or_zero(x: Tensor) -> Tensor:
    """Returns x with 0 for -inf, to subtract before `exp`. In a row without keys, -inf minus -inf would be NaN."""
    return x.masked_fill(x == -math.inf, 0)


def with_logit(part: Partial, logit: Tensor) -> Partial:
    """Adds one term to each row's softmax denominator, for a logit that has no value vector."""
    lse = torch.logaddexp(part.lse, logit)
    return Partial(part.out * (part.lse - finite_or_zero(lse)).exp(), lse)


def joined(parts: list[Partial]) -> Partial:
    lses = torch.stack([part.lse for part in parts])
    top = finite_or_zero(lses.amax(0))
    weights = (lses - top).exp()
    total = weights.sum(0)
    out = (weights * torch.stack([part.out for part in parts])).sum(0)
    return Partial(out / total.masked_fill(total == 0, 1), top + total.log())


class Kernel(Scorer):
    """Emulates one launch: `forward`, and then `backward` if gradients are wanted."""

    precision: ClassVar[str] = ""  # what its backend declares
    traceable: ClassVar[bool] = False  # whether torch.compile can follow `forward`, and autograd differentiate it
    batch_invariant: ClassVar[bool] = False  # what its backend promises
    tile: ClassVar[int] = 128  # keys
    fp8_gain: ClassVar[float] = 256.0  # lifts P clear of fp8's subnormals

    result: Partial  # as the forward saves it for the backward
    do: Tensor

    def __init__(self, call: Call, memory: dict[Any, Any]) -> None:
        super().__init__(call, memory)
        self.in_backward = False
        self.seed = self.dropout_seed() if call.dropout else 0

    def prepare(self) -> None:
        if self.call.k_new is not None:
            self.append()
        self.q, self.k, self.v = self.load("q"), self.load("k"), self.load("v")
        if self.call.rotary_cos is not None:
            self.q = self.rotated(self.q, self.query_positions())
        self.listed = None if self.call.index_lists is None else self.list_counts()
        if self.listed is not None:  # a key that no list names is never loaded
            self.k, self.v = (self.unless_listed(name, x, self.listed) for name, x in (("k", self.k), ("v", self.v)))
        self.bias = None if self.call.bias is None else self.stored("bias").float()
        self.sinks = None if self.call.sinks is None else self.stored("sinks").view(1, -1, 1, 1)
        self.keep = self.kept() if self.call.dropout else None

    def unless_listed(self, name: str, x: Tensor, listed: Tensor) -> Tensor:
        return x.where(listed.any(2)[..., None], 0)

    # Dropout

    def dropout_seed(self) -> int:
        return int(torch.randint(2**62, ()))

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=torch.Generator(self.device).manual_seed(self.seed), device=self.device)

    def draws(self) -> Tensor:
        return self.uniform(self.batch, self.heads, self.rows, self.keys)

    def kept(self) -> Tensor:
        return self.draws() >= self.call.dropout

    def dropped(self, x: Tensor, keys: slice) -> Tensor:
        return x if self.keep is None else x * self.keep[..., keys]

    def rescale(self) -> float:
        return 1 / (1 - self.call.dropout)

    # Forward

    def splits(self) -> int:
        return self.call.case.splits or 1

    def spans(self) -> list[range]:
        """Returns the keys of each split. The last splits may be empty."""
        size = -(-self.keys // self.splits())
        return [range(self.keys)[i * size : (i + 1) * size] for i in range(self.splits())]

    def tiles(self, span: range) -> Iterator[slice]:
        return (slice(start, min(start + self.tile, span.stop)) for start in span[:: self.tile])

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def first_max(self) -> float:
        return -math.inf

    def next_max(self, top: Tensor, scores: Tensor) -> Tensor:
        return torch.maximum(top, scores.amax(-1, keepdim=True))

    def shift(self, top: Tensor) -> Tensor:
        return finite_or_zero(top)

    def round_p(self, p: Tensor) -> Tensor:
        """Rounds P for the product with V."""
        operand = torch.float8_e4m3fn if self.call.case.quantize != "none" else self.call.q.dtype
        if operand.itemsize > 1:
            return rounded(p, operand)
        gain = self.fp8_gain / (2 if torch.finfo(operand).max < 256 else 1)  # e4m3fnuz ends at 240
        return rounded(p * gain, operand) / gain

    def add_weights(self, total: Tensor, decay: Tensor, p: Tensor, keys: slice) -> Tensor:
        return total * decay + p.sum(-1, keepdim=True)

    def add_values(self, acc: Tensor, decay: Tensor, p: Tensor, v: Tensor) -> Tensor:
        return acc * decay + p @ v

    def normalise(self, acc: Tensor, total: Tensor, top: Tensor) -> Partial:
        return Partial(acc * (self.rescale() / total.masked_fill(total == 0, 1)), top + total.log())

    def sweep(self, span: range) -> Partial:
        """Runs the online softmax over one split's keys."""
        top = self.q.new_full((self.batch, self.heads, self.rows, 1), self.first_max())
        total, acc = torch.zeros_like(top), top.new_zeros((*top.shape[:3], self.v.shape[-1]))
        for keys in self.tiles(span):
            scores = self.scores(keys)
            new_top = self.next_max(top, scores)
            shift = self.shift(new_top)
            p, decay, top = self.exp(scores - shift), self.exp(top - shift), new_top
            total = self.add_weights(total, decay, p, keys)
            acc = self.add_values(acc, decay, self.round_p(self.dropped(p, keys)), self.v[:, :, keys])
        return self.normalise(acc, total, top)

    def join(self, parts: list[Partial]) -> Partial:
        return joined(parts)

    @staticmethod
    def merge(parts: list[Partial]) -> Partial:
        """Joins the results of separate calls, as a library's public merge function does."""
        return joined(parts)

    def add_sinks(self, part: Partial, sinks: Tensor) -> Partial:
        return with_logit(part, sinks)

    def attend(self) -> Partial:
        parts = [self.sweep(span) for span in self.spans()]
        whole = self.join(parts) if len(parts) > 1 else parts[0]
        return whole if self.sinks is None else self.add_sinks(whole, self.sinks)

    def returned_lse(self) -> Tensor:
        return self.result.lse

    def out_buffer(self, buffer: Tensor, out: Tensor) -> Tensor:
        """Writes the output into the caller's buffer, and returns that."""
        return buffer.copy_(out)

    def forward(self) -> Outputs:
        self.prepare()
        out, lse = self.attend()
        self.result = Partial(rounded(out, self.dtype), lse)
        outputs = Outputs(self.store("q", out.to(self.dtype)))
        if self.call.out_buffer is not None:
            outputs.out = self.out_buffer(self.call.out_buffer, outputs.out)
        if self.call.return_lse:
            outputs.lse = self.store("q", self.returned_lse())[..., 0].transpose(-1, -2)
        return outputs

    # Backward

    def probabilities(self, keys: slice) -> Tensor:
        return self.exp(self.scores(keys) - finite_or_zero(self.result.lse))

    def dp(self, keys: slice) -> Tensor:
        return self.dropped(self.do @ self.v[:, :, keys].mT, keys) * self.rescale()

    def through_softcap(self, ds: Tensor, keys: slice) -> Tensor:
        cap = self.softcap()
        return ds * (1 - self.tanh(self.dot(keys) / cap).square()) if cap else ds

    def through_score_mod(self, ds: Tensor, keys: slice) -> Tensor:
        if self.call.score_mod is None:
            return ds
        with torch.enable_grad():
            scores = self.capped(self.dot(keys)).requires_grad_()
            return torch.autograd.grad(self.modified(scores, keys), scores, ds)[0]

    def first_dq(self) -> Tensor:
        return torch.zeros_like(self.q)

    def add_dq(self, dq: Tensor, ds: Tensor, keys: slice) -> Tensor:
        return dq + ds @ self.k[:, :, keys]

    def tile_dk(self, ds: Tensor, keys: slice) -> Tensor:
        return ds.mT @ self.q

    def tile_dv(self, p: Tensor, keys: slice) -> Tensor:
        return rounded(self.dropped(p, keys), self.dtype).mT @ self.do * self.rescale()

    def add_dbias(self, dbias: Tensor, ds: Tensor) -> None:
        dbias += ds.sum_to_size(dbias.shape)

    def over_group(self, x: Tensor) -> Tensor:
        """Sums the query heads of each group into their KV head."""
        return x.unflatten(1, (self.kv_heads, self.group)).sum(2)

    def shared_gradient(self, dk: Tensor, dv: Tensor) -> Tensor:
        """Returns the gradient of a tensor that is both K and V."""
        return dk + pad(dv, (0, dk.shape[-1] - dv.shape[-1]))

    def gradients(self) -> dict[str, Tensor]:
        """Returns the gradients in float32. dq, dk and dv are (B, H, S, D)."""
        delta = (self.do * self.result.out).sum(-1, keepdim=True)
        dq, dk, dv = self.first_dq(), torch.zeros_like(self.k), torch.zeros_like(self.v)
        grads = {}
        if self.bias is not None and "dbias" in self.call.differentiable():
            grads["dbias"] = torch.zeros_like(self.bias)
        for keys in self.tiles(range(self.keys)):
            p = self.probabilities(keys)
            ds = p * (self.dp(keys) - delta)
            if "dbias" in grads:
                self.add_dbias(tile_of(grads["dbias"], keys), ds)
            ds = rounded(self.through_softcap(self.through_score_mod(ds, keys), keys), self.dtype)
            dq = self.add_dq(dq, ds, keys)
            dk[:, :, keys], dv[:, :, keys] = self.tile_dk(ds, keys), self.tile_dv(p, keys)
        if self.sinks is not None:
            grads["dsinks"] = -((self.sinks - self.result.lse).exp() * delta).sum((0, 2, 3))
        return grads | {"dq": dq * self.scale(), "dk": dk * self.scale(), "dv": dv}

    def backward(self) -> dict[str, Tensor]:
        """Returns the gradients under `call.do`, arranged like their inputs.

        Like a GPU kernel, it loads those again.
        """
        self.in_backward = True
        self.prepare()
        self.do = self.load("do")
        grads = self.gradients()
        grads["dq"] = self.store("q", grads["dq"].to(self.dtype))
        if self.call.shared_kv:
            grads["dk"] = self.shared_gradient(grads["dk"], grads.pop("dv"))
        for name in grads.keys() & {"dk", "dv"}:
            grads[name] = self.store(name[1], self.over_group(grads[name]).to(self.dtype))
        if "dbias" in grads:
            grads["dbias"] = grads["dbias"].to(self.stored("bias").dtype)
        return grads
