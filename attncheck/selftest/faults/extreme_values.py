"""Faults of range and precision."""

import math

import torch
from torch import Tensor

from attncheck.selftest.correct import LOG2_E, Flash, FlashFused, SmallTiles, added_in
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.kernel import Partial, finite_or_zero
from attncheck.selftest.loading import rounded

fault = FaultClass("Extreme values")
HALF = "dtype!=fp32"


@fault()
class MaxStartsAtZero(Flash):
    """The running maximum starts at 0, so that rows of very negative scores underflow."""

    def first_max(self) -> float:
        return 0.0


@fault()
class MaxStartsAtSentinel(Flash):
    """The running maximum starts at -10,000."""

    def first_max(self) -> float:
        return -1e4


@fault("dtype=bf16")
class Bf16MaxStartsAtSentinel(Flash):
    """The same in bf16 alone, where such scores are too coarse for the budget to bound their rows."""

    def first_max(self) -> float:
        return -1e4 if self.call.q.dtype == torch.bfloat16 else -math.inf


@fault(needs="nonfinite")
class NanScoresHidden(Flash):
    """A score that is NaN counts as hidden, as it does under a maximum that ignores NaN."""

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return super().hide(scores, visible & ~scores.isnan())


@fault(needs="nonfinite")
class InfinityClamped(Flash):
    """The output is clamped to the range of its dtype."""

    def attend(self) -> Partial:
        out, lse = super().attend()
        limit = min(torch.finfo(self.dtype).max, torch.finfo(out.dtype).max)
        return Partial(out.clamp(-limit, limit), lse)


@fault("kv_len>128")
class MaxFromFirstTile(Flash):
    """The maximum is set by the first tile that has a key, and never raised."""

    def next_max(self, top: Tensor, scores: Tensor) -> Tensor:
        return top.where(top > -math.inf, super().next_max(top, scores))


@fault("kv_len>128")
class SmallRescaleSkipped(Flash):
    """The accumulator is not rescaled when the maximum rises by under 0.02; the denominator is."""

    def add_values(self, acc: Tensor, decay: Tensor, p: Tensor, v: Tensor) -> Tensor:
        return super().add_values(acc, decay.masked_fill(decay > math.exp(-0.02), 1), p, v)


@fault("softcap>0", report="vllm-project/vllm/issues/56578")
class TanhOverflows(Flash):
    """tanh is a ratio of exponentials, which is NaN once a score is 88 times the cap."""

    def tanh(self, x: Tensor) -> Tensor:
        x = x.double()  # so that its only fault is the range
        up, down = (e.where(e.float().isfinite(), math.inf) for e in (x.exp(), (-x).exp()))
        return ((up - down) / (up + down)).float()


@fault("sinks=true", report="sgl-project/sgl-kernel-xpu/pull/235")
class SinkOverflows(Flash):
    """The sink is left out of the maximum, so that its term overflows where all scores are far below it."""

    def add_sinks(self, part: Partial, sinks: Tensor) -> Partial:
        growth = 1 + (sinks - part.lse).exp()
        return Partial(part.out / growth, (part.lse + growth.log()).where(part.lse > -math.inf, sinks))


@fault("scale!=default")
class MaskBeforeScale(Flash):
    """Hidden scores become -inf before they are scaled, which breaks for a scale of zero or less."""

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores.where(visible, -math.inf * self.scale())


@fault(report="torch-spyre/torch-spyre/issues/4517")
class ExpSaturates(Flash):
    """The exponential of a score never falls below 2^-24, so that hidden keys keep a little weight."""

    def exp(self, x: Tensor) -> Tensor:
        return x.exp().clamp(min=2.0**-24) if x.shape[-1] > 1 else x.exp()

    def normalise(self, acc: Tensor, total: Tensor, top: Tensor) -> Partial:
        return super().normalise(acc * (top > -math.inf), total, top)


@fault()
class ShortLog2e(Flash):
    """log2(e) is written as 1.44, which is 0.2% short."""

    def scale(self) -> float:
        return super().scale() * 1.44 / LOG2_E


@fault(HALF, report="ggml-org/llama.cpp/pull/13975")
class HalfAccumulator(Flash):
    """The output is accumulated in half precision."""

    def add_values(self, acc: Tensor, decay: Tensor, p: Tensor, v: Tensor) -> Tensor:
        return added_in(self.dtype, acc * decay, p, v)


@fault(HALF)
class HalfDenominator(Flash):
    """The running denominator is kept in half precision."""

    def add_weights(self, total: Tensor, decay: Tensor, p: Tensor, keys: slice) -> Tensor:
        return rounded(super().add_weights(total, decay, p, keys), self.dtype)


@fault(HALF, needs="backward", report="NVIDIA/TransformerEngine/pull/821")
class HalfDqAccumulator(SmallTiles):
    """Declared `fused`, yet dQ is rounded to half precision after each tile of 32 keys."""

    def add_dq(self, dq: Tensor, ds: Tensor, keys: slice) -> Tensor:
        return rounded(super().add_dq(dq, ds, keys), self.dtype)


@fault(HALF)
class HalfScores(FlashFused):
    """Declared `fused`, yet the scores are rounded to half precision."""

    def dot(self, keys: slice) -> Tensor:
        return rounded(super().dot(keys), self.dtype)


@fault(HALF, needs="backward")
class HalfSavedLse(FlashFused):
    """Declared `fused`, yet the backward reads the LSE in half precision."""

    def probabilities(self, keys: slice) -> Tensor:
        return self.exp(self.scores(keys) - rounded(finite_or_zero(self.result.lse), self.dtype))


@fault("dtype!=fp32,bias_dtype=fp32")
class FloatBiasNarrowed(FlashFused):
    """Declared `fused`, yet a float32 bias is rounded to the input dtype."""

    def prepare(self) -> None:
        super().prepare()
        self.bias = None if self.bias is None else rounded(self.bias, self.dtype)


@fault("dtype=fp16")
class Fp16WeightsAsBf16(Flash):
    """P is rounded to bf16 for fp16 inputs too."""

    def round_p(self, p: Tensor) -> Tensor:
        return super().round_p(rounded(p, torch.bfloat16) if self.dtype == torch.float16 else p)


@fault("dtype=fp16")
class SubnormalWeightsFlushed(Flash):
    """Weights below fp16's smallest normal number become zero, and the denominator still counts them."""

    def round_p(self, p: Tensor) -> Tensor:
        return super().round_p(p * (p >= 2.0**-14) if self.dtype == torch.float16 else p)


@fault("dtype=e4m3|e5m2|e4m3fnuz|e5m2fnuz; quantize!=none", report="ROCm/FlyDSL/pull/1020")
class Fp8WeightsUnderflow(Flash):
    """P is not scaled up before it is rounded to fp8, so that the many small weights of a long row vanish."""

    fp8_gain = 1.0


@fault("dtype=fp32")
class UndeclaredTf32(Flash):
    """The product of float32 Q and K cuts both to 10 fraction bits."""

    def dot(self, keys: slice) -> Tensor:
        if self.dtype != torch.float32:
            return super().dot(keys)
        q, k = ((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (self.q, self.k[:, :, keys]))
        return (q @ k.mT) * self.scale()


@fault("alibi!=none,dtype!=fp32")
class AlibiPositionsInHalf(Flash):
    """ALiBi subtracts positions that are held in the input dtype; bf16 counts exactly only to 256."""

    def alibi(self, slopes: Tensor, keys: slice) -> Tensor:
        return -slopes * (rounded(self.key[keys], self.dtype) - rounded(self.diagonal(), self.dtype)).abs()
