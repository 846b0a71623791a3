"""Faults in which an option is accepted and then dropped or misread."""

from torch import Tensor

from attncheck.cases.readers import OPEN
from attncheck.selftest.correct import LOG2_E, Flash
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.kernel import Partial

fault = FaultClass("Ignored options")


@fault("window!=none", needs="backward")
class BackwardIgnoresWindow(Flash):
    """The backward is not given the window."""

    def window(self) -> tuple[int, int]:
        return (OPEN, OPEN) if self.in_backward else super().window()


@fault("window!=none,q_len=1", report="karpathy/nanochat/issues/452")
class DecodeIgnoresWindow(Flash):
    """The shortcut for a single query has no window."""

    def window(self) -> tuple[int, int]:
        return (OPEN, OPEN) if self.rows == 1 else super().window()


@fault("softcap>0")
class SoftcapDropped(Flash):
    """Softcap is accepted and never applied."""

    def softcap(self) -> float:
        return 0.0


@fault("softcap>0,storage=paged|packed_paged")
class PagedSoftcapDropped(Flash):
    """The paged path has no softcap."""

    def softcap(self) -> float:
        return super().softcap() if self.call.page_table is None else 0.0


@fault("softcap>0", needs="backward")
class SoftcapSlopeMissing(Flash):
    """The backward leaves out the derivative of tanh."""

    def through_softcap(self, ds: Tensor, keys: slice) -> Tensor:
        return ds


@fault("softcap>0,bias!=none; softcap>0,alibi!=none; softcap>0,score_mod!=none")
class SoftcapAfterBias(Flash):
    """Softcap is applied after the bias and ALiBi."""

    def scores(self, keys: slice) -> Tensor:
        return self.hide(self.capped(self.biased(self.modified(self.dot(keys), keys), keys)), self.visible(keys))


@fault(needs="lse", report="lightseekorg/tokenspeed/pull/571")
class LseInBase2(Flash):
    """The LSE is returned in base 2."""

    def returned_lse(self) -> Tensor:
        return super().returned_lse() * LOG2_E


@fault("sinks=true", needs="lse")
class LseOmitsSink(Flash):
    """The returned LSE is taken before the sink is added."""

    def returned_lse(self) -> Tensor:
        return super().returned_lse() if self.sinks is None else self.sweep(range(self.keys)).lse


@fault("sinks=true,splits>1")
class SplitsDropSink(Flash):
    """The kernel that joins splits has no sinks."""

    def add_sinks(self, part: Partial, sinks: Tensor) -> Partial:
        return part if self.splits() > 1 else super().add_sinks(part, sinks)


@fault("descale=head", report="vllm-project/vllm/pull/51363")
class HeadDescalesDropped(Flash):
    """Descales for each head are not passed on; one for the whole tensor is."""

    def descale(self, name: str) -> Tensor | None:
        descale = super().descale(name)
        return None if descale is None or descale.numel() > 1 else descale


@fault("scale=0")
class ZeroScaleMeansDefault(Flash):
    """`scale or default` takes a scale of 0 for none."""

    def scale(self) -> float:
        return super().scale() or self.call.q.shape[-1] ** -0.5


@fault("scale!=default", needs="backward")
class BackwardDefaultScale(Flash):
    """The backward is not given the scale."""

    def scale(self) -> float:
        return self.call.q.shape[-1] ** -0.5 if self.in_backward else super().scale()


@fault("alibi=batch,batch>1")
class SlopesOfFirstSequence(Flash):
    """ALiBi slopes for each sequence are accepted, and the first one's are used."""

    def slopes(self, alibi: Tensor) -> Tensor:
        return super().slopes(alibi)[:1]


@fault("mask!=none,causal!=none")
class MaskReplacesCausal(Flash):
    """A mask tensor switches the causal flag off."""

    def is_causal(self) -> bool:
        return super().is_causal() and self.call.mask is None
