"""Describes a faulty kernel for the catalogue."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from attncheck.cases import Case, Selector
from attncheck.selftest.correct import KERNELS
from attncheck.selftest.emulated import Emulated
from attncheck.selftest.kernel import Kernel

K = TypeVar("K", bound=Kernel)
# The result or check that shows a fault.
Needs = Literal["", "lse", "backward", "append", "merge", "compile", "refusal", "nonfinite", "corrupt"]
DROPOUT_CLASS = "Dropout"


def name_of(kernel: type[Kernel]) -> str:
    """Returns a kernel's name in the catalogue, such as `split-k-half` for `SplitKHalf`."""
    return re.sub(r"(?<!^)(?=[A-Z])", "-", kernel.__name__).lower()


@dataclass(frozen=True)
class Fault:
    kernel: type[Kernel]
    fault_class: str
    # Outside `where`, and in calls that do not ask for what it `needs`, the kernel gives the same bits as its base.
    # The kernel never reads these: they only spare the self-test calls that can show nothing.
    where: Selector
    needs: Needs
    report: str  # the address of the public report that it is modelled on, if any
    gpu: bool  # whether it exists only on a GPU

    @property
    def name(self) -> str:
        return name_of(self.kernel)

    @property
    def description(self) -> str:
        return " ".join((self.kernel.__doc__ or "").split())

    @property
    def base(self) -> str:
        """Returns the name of the correct kernel that the fault was made from."""
        return next(name_of(parent) for parent in self.kernel.__mro__ if parent in KERNELS)

    def backend(self) -> Emulated:
        return Emulated(self.kernel)

    def can_show(self, check: str, case: Case, *, lse: bool, backward: bool) -> bool:
        if check == "dropout" and self.fault_class != DROPOUT_CLASS:
            return False  # that check makes hundreds of calls, and these faults show as well without dropout
        asked = {"": True, "lse": lse, "backward": backward}.get(self.needs, self.needs == check)
        return asked and self.where.matches(case)


@dataclass
class FaultClass:
    """Collects the faults of one class. An instance decorates each of them."""

    title: str
    members: list[Fault] = field(default_factory=list)

    def __call__(
        self, where: str = "", *, needs: Needs = "", report: str = "", gpu: bool = False
    ) -> Callable[[type[K]], type[K]]:
        """Returns a decorator that registers a kernel as a fault. `report` is a path on GitHub."""

        def register(kernel: type[K]) -> type[K]:
            address = f"https://github.com/{report}" if report else ""
            self.members.append(Fault(kernel, self.title, Selector(where), needs, address, gpu))
            return kernel

        return register
