"""Faults of kernels whose V is the leading channels of K."""

from torch import Tensor

from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import dense_strides, reread
from attncheck.selftest.kernel import Partial

fault = FaultClass("Shared K and V")
SHARED = "shared_kv=true"
HEAD_TILE = 16  # decode kernels take this many query heads as the rows of one product


@fault(SHARED)
class SharedVAssumedContiguous(Flash):
    """V is a view of K, and is read as if its rows were adjacent."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, dense_strides(x)) if name == "v" and self.call.shared_kv else x


@fault(SHARED)
class SharedVFromLastChannels(Flash):
    """V is taken from the end of each row of K."""

    def stored(self, name: str) -> Tensor:
        if name == "v" and self.call.shared_kv:
            return super().stored("k")[..., -self.call.v.shape[-1] :]
        return super().stored(name)


@fault(SHARED)
class SharedScoreWithoutRopePart(Flash):
    """The channels of K that are not V are left out of the scores."""

    def dot(self, keys: slice) -> Tensor:
        if not self.call.shared_kv:
            return super().dot(keys)
        return (self.q[..., : self.v.shape[-1]] @ self.v[:, :, keys].mT) * self.scale()


@fault(f"{SHARED},heads>{HEAD_TILE}")
class SharedLastHeadTileLost(Flash):
    """The heads are taken 16 at a time, and those that fill no tile are never written."""

    def attend(self) -> Partial:
        out, lse = super().attend()
        if not self.call.shared_kv or self.heads <= HEAD_TILE:
            return Partial(out, lse)
        return Partial(out * (self.arange(self.heads) < self.heads // HEAD_TILE * HEAD_TILE)[:, None, None], lse)


@fault(SHARED, needs="backward")
class SharedGradientOverwritten(Flash):
    """dV is stored over the leading channels of dK, instead of being added to them."""

    def shared_gradient(self, dk: Tensor, dv: Tensor) -> Tensor:
        dk[..., : dv.shape[-1]] = dv
        return dk
