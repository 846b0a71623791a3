"""Shared K and V, as in multi-head latent attention (MLA)."""

from typing import TYPE_CHECKING, Any

from attncheck.attention.option import Option
from attncheck.errors import UsageError

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem
    from attncheck.inputs import Call


class SharedKv(Option):
    """True if V is the leading channels of K. The one tensor then has one gradient, `dk`, which is dK + dV."""

    name, words, rank, off = "shared_kv", "the shared K and V", 0, False

    @classmethod
    def from_user(cls, value: Any, problem: "Problem") -> bool:
        leading, v = problem.k[..., : problem.v.shape[-1]], problem.v
        if value and not (leading.shape == v.shape and ((leading == v) | (leading.isnan() & v.isnan())).all()):
            raise UsageError(f"shared_kv says that v is k[..., :{v.shape[-1]}], but their values differ")
        return value

    def source(self, call: "Call") -> str:
        return ""  # the reference takes V from K
