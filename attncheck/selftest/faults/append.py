"""Faults of kernels that write new keys into the cache, and rotate them."""

from torch import Tensor

from attncheck.inputs import Outputs
from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import dense_strides
from attncheck.selftest.loading import Index

fault = FaultClass("Append and RoPE")
APPEND = "append=true"
ROPE = "rope!=none"


@fault(APPEND, needs="append")
class AppendNotKept(Flash):
    """The new rows are used for this call, but V's never reach the caller's cache. The output is right."""

    def append(self) -> None:
        self.call = self.call if self.call.shared_kv else self.call.replace(v=self.call.v.clone())
        super().append()


@fault(ROPE, needs="append")
class AppendStoredUnrotated(Flash):
    """The cache gets the new keys as they were before their rotation. The output is right."""

    def forward(self) -> Outputs:
        outputs = super().forward()
        self.call = self.call.replace(rotary_cos=None)
        if self.call.k_new is not None:
            self.append()
        return outputs


@fault(APPEND)
class AppendWritesOneMore(Flash):
    """The last new row is also stored in the slot after it, which the call itself never reads."""

    def write(self, name: str, slots: Index, rows: Tensor) -> None:
        super().write(name, (*slots[:-1], (slots[-1] + 1).clamp(max=self.written(name).shape[-3] - 1)), rows)
        super().write(name, slots, rows)


@fault(f"{APPEND},storage=paged|packed_paged")
class AppendStaysInItsPage(Flash):
    """The page is looked up once, for the first new row, and later rows wrap around inside it."""

    def new_slots(self) -> Index:
        slots = super().new_slots()
        return (slots[0][:, :1].expand_as(slots[0]), slots[1]) if self.call.case.paged else slots


@fault(f"{APPEND},storage=indexed")
class AppendIgnoresCacheRow(Flash):
    """Reads go to the sequence's row of the cache, and writes to the row with its own number."""

    def new_slots(self) -> Index:
        slots = super().new_slots()
        return slots if self.call.kv_rows is None else (self.arange(self.batch)[:, None].expand_as(slots[0]), slots[1])


@fault(f"{APPEND},layout!=contiguous", report="flashinfer-ai/flashinfer/pull/527")
class AppendAssumesContiguous(Flash):
    """The new rows are written as if the cache were contiguous. Reads use its strides."""

    def written(self, name: str) -> Tensor:
        cache = super().written(name)
        return cache if self.call.case.layout == "contiguous" else cache.as_strided(cache.shape, dense_strides(cache))


@fault("storage=left_padded")
class LeftPaddingIgnored(Flash):
    """Each sequence is read from the start of its row."""

    def left_padding(self) -> Tensor:
        return super().left_padding() * 0


@fault(ROPE)
class RopeAlwaysInterleaved(Flash):
    """Neighbouring channels are paired, whatever was asked for."""

    def interleaved(self) -> bool:
        return True


@fault(ROPE, report="pytorch/executorch/pull/2010")
class RopeKeysFromZero(Flash):
    """The positions of the new keys start at 0, and not after the cached ones."""

    def key_positions(self) -> Tensor:
        return super().key_positions() - self.cached()


@fault(f"{ROPE},q_len>1")
class RopeQueriesShareOnePosition(Flash):
    """Under a causal mask too, every query is rotated as the first."""

    def query_positions(self) -> Tensor:
        return super().query_positions()[:, :1]
