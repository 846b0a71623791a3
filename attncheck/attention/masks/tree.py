"""The tree mask of speculative decoding."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Mask, Sequences
from attncheck.attention.random import Draw
from attncheck.cases import Case
from attncheck.errors import UsageError

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem
    from attncheck.inputs import Call


class Tree(Mask):
    """bool (B, Sq, Sq), True where the second query is the first or one of its ancestors.

    The queries are drafts of the last keys. Each sees every key before the drafts, itself and its ancestors.
    """

    name, words, rank = "tree", "the tree mask", 55
    kind, axes, example = "tensor", "bqq", "random"
    couples_queries = True

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> Tensor | None:
        if case.tree == "none":
            return None
        node = torch.arange(case.q_len, device=draw.device).expand(case.batch, -1)
        if case.tree == "binary":
            parents = (node - 1) // 2
        else:  # any earlier node, or -1 for a further root
            trees = 1 if case.tree == "shared" else case.batch
            parents = (draw.uniform("tree", trees, case.q_len) * (node + 1)).long() - 1
        seen = torch.zeros((case.batch, case.q_len, case.q_len + 1), dtype=torch.bool, device=draw.device)
        while bool((node >= 0).any()):
            seen.scatter_(2, node[..., None] + 1, True)
            node = parents.gather(1, node.clamp(min=0)).where(node >= 0, -1)
        return seen[..., 1:].contiguous()

    @classmethod
    def from_user(cls, value: Any, problem: "Problem") -> Tensor:
        if value.dtype != torch.bool:
            raise UsageError(f"tree has dtype {value.dtype}; expected booleans, True where a draft sees another")
        return super().from_user(value, problem).expand(problem.shape[0], -1, -1)

    def part(self, batch: Sequences, rows: slice, keys: slice) -> Tensor:
        """Kernels take a tree for each sequence, also where a batch repeats a single one."""
        trees: Tensor = super().part(batch, rows, keys)
        return trees.expand(len(batch), -1, -1) if isinstance(batch, list) else trees

    def visible(self, block: Block) -> Tensor:
        ancestors = self.value.expand(block.problem.shape[0], -1, -1)
        draft = block.key - (block.diagonal - block.query)
        related = ancestors[block.indices[0], block.query, draft.clamp(0, ancestors.shape[2] - 1)]
        return (draft < 0) | related

    def source(self, call: "Call") -> str:
        return (
            "draft = j - (len(K) - len(Q))\n"
            "S = S.masked_fill((draft >= 0) & ~tree[b, : len(Q), draft.clamp(min=0)], -torch.inf)"
        )
