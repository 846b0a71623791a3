"""Compares one call of two captures: its arguments, its inputs and its results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Additive, Option
from attncheck.attention.options import OPTIONS
from attncheck.cases.readers import write_value
from attncheck.errors import UsageError
from attncheck.inputs import Problem
from attncheck.judge.captured import as_meant, unread_in_words
from attncheck.judge.fitting import FINITE_MASK
from attncheck.judge.judgement import Judge, Judgement, on_device
from attncheck.judge.mistakes import read
from attncheck.judge.saved import load_call, located

_SAME_NUMBER = 1e-6  # relative; an option may have passed through float32


class Side:
    """One capture's version of a call."""

    def __init__(self, label: str, path: Path, device: torch.device) -> None:
        self.label, self.path, self.saved = label, path, load_call(path)
        self.unread = unread_in_words(self.saved.header)
        with located(path):
            if "out" not in self.saved.outputs:
                raise UsageError("holds no output")
            self._given = as_meant(on_device(self.saved.arguments | self.saved.outputs, device), self.saved.header)
            self._reading = read(self._given)
        self.problem, self.got = self._reading.problem, self._reading.outputs()

    @cached_property
    def judgement(self) -> Judgement:
        return Judge(self._reading, explain=False).judgement(self.label, self.got)

    def explained(self) -> Judgement:
        return Judge(self._reading).judgement(f"{self.label}  {self.path}", self.got, self._given)

    def error(self, name: str) -> Tensor:
        """Returns a result minus its truth."""
        expected = self.judgement.expected
        assert expected is not None
        error = self.got.tensors()[name].double() - expected.truth.tensors()[name]
        return error.masked_fill(~expected.judged(name), 0)

    @cached_property
    def visible(self) -> Tensor:
        """bool (B, H or 1, Sq, Sk): the pairs that nothing hides, be it a mask or a large negative bias."""
        problem = self.problem
        visible = Block.whole(problem).visible
        if problem.bias is not None:
            visible = visible & ~(problem.bias <= FINITE_MASK)
        return visible.expand(problem.shape[0], -1, *problem.shape[2:])

    @cached_property
    def keys(self) -> slice:
        """The keys from the first to the last that any query sees. Caches of different kinds agree on these."""
        seen = self.visible.any(2).flatten(0, 1).any(0).nonzero()
        return slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(0, 0)


def distance(a: Tensor, b: Tensor, where: Tensor | None = None) -> float:
    """Returns the norm of the difference, over the greater norm. It is infinite if only one of them is finite."""
    a, b = torch.broadcast_tensors(a.double(), b.double())
    if where is not None:
        a, b = a.masked_fill(~where, 0), b.masked_fill(~where, 0)
    if (a.isfinite() != b.isfinite()).any():
        return math.inf
    a, b = (x.nan_to_num(0, 0, 0) for x in (a, b))
    return float((a - b).norm() / max(a.norm(), b.norm())) if (a != b).any() else 0.0


@dataclass
class Pair:
    a: Side
    b: Side

    @property
    def epsilon(self) -> float:
        """The relative rounding step of the coarser dtype."""
        return max(torch.finfo(side.problem.dtype).eps for side in (self.a, self.b))

    @cached_property
    def _keys(self) -> tuple[slice, slice]:
        is_same = self.a.problem.shape[3] == self.b.problem.shape[3]
        return (slice(None), slice(None)) if is_same else (self.a.keys, self.b.keys)

    @cached_property
    def _visible(self) -> tuple[Tensor, Tensor]:
        return self.a.visible[..., self._keys[0]], self.b.visible[..., self._keys[1]]

    @cached_property
    def _seen_keys(self) -> Tensor:
        """bool (B, Sk): the keys that some query sees."""
        return (self._visible[0] | self._visible[1]).any(2).any(1)

    @cached_property
    def _rows(self) -> Tensor:
        """bool (B, Sq): the queries that are not padding. Only some implementations hide all keys from padding."""
        a, b = (visible.any(3).any(1) for visible in self._visible)
        q_len, kv_len = a.shape[1], self._seen_keys.shape[1]
        is_seen = self._seen_keys[:, kv_len - q_len :] if kv_len >= q_len else torch.ones_like(a)
        return (a & b) | ((a | b) & is_seen)

    def sizes(self) -> str:
        """Returns how the sizes differ, or "". The other methods need them to be equal."""
        a, b = (
            {
                "the batch": side.problem.shape[0],
                "the number of heads": side.problem.shape[1],
                "the number of queries": side.problem.shape[2],
                "the number of keys in use": visible.shape[3],
                "the head size": side.problem.q.shape[3],
                "the head size of v": side.problem.v.shape[3],
            }
            for side, visible in zip((self.a, self.b), self._visible, strict=True)
        )
        return "; ".join(_both(name, a[name], b[name]) for name in a if a[name] != b[name])

    def exact_arguments(self) -> Iterator[str]:
        """Yields the differences in the arguments that rounding cannot change."""
        a, b = self.a.problem, self.b.problem
        numbers = {"scale": (a.softmax_scale, b.softmax_scale)}
        for option in (*a.modifiers, *b.modifiers):
            if option.kind == "number":
                numbers[option.name] = getattr(a, option.name), getattr(b, option.name)
        for name, (ours, theirs) in numbers.items():
            if not math.isclose(ours, theirs, rel_tol=_SAME_NUMBER):
                yield _both(name, *(f"{x:.7g}" if x or name == "scale" else "off" for x in (ours, theirs)))
        if (a.sinks is None) != (b.sinks is None):
            yield f"only {'B' if a.sinks is None else 'A'} has sinks"
        differing = (self._visible[0] != self._visible[1]) & self._rows[:, None, :, None]
        if differing.any():
            yield self._mask_difference(differing)

    def _mask_difference(self, differing: Tensor) -> str:
        a, b = self.a.problem, self.b.problem
        at = tuple(map(int, torch.unravel_index(differing.byte().argmax(), differing.shape)))
        only = "A" if self._visible[0].expand_as(differing)[at] else "B"
        example = f"query {at[2]} of sequence {at[0]} sees key {at[3]} only in {only}"
        masks = {mask.name: mask for mask in (*a.masks, *b.masks)}
        named = [name for name in masks if masks[name].kind == "number" and _shown(a, name) != _shown(b, name)]
        if not named or any(mask.kind != "number" for mask in masks.values()):
            return f"the mask differs: {example}"
        return f"{'; '.join(_both(name, _shown(a, name), _shown(b, name)) for name in named)}, so {example}"

    def tensor_arguments(self) -> dict[str, float]:
        """Returns the distances between the arguments that are tensors of numbers."""
        a, b = self.a.problem, self.b.problem
        found = {} if a.sinks is None or b.sinks is None else {"sinks": distance(a.sinks, b.sinks)}
        added = [[option for option in problem.modifiers if isinstance(option, Additive)] for problem in (a, b)]
        if names := dict.fromkeys(_keyword(option) for options in added for option in options):
            terms = []
            for problem, options, keys in zip((a, b), added, self._keys, strict=True):
                zeros = problem.q.new_zeros(problem.shape[3], dtype=torch.float64)
                terms.append(sum((o.term(Block.whole(problem), torch.float64) for o in options), zeros)[..., keys])
            found[" or ".join(names)] = distance(terms[0], terms[1], self._visible[0] & self._visible[1])
        return found

    def inputs(self, spared: float = 0.0) -> dict[str, float]:
        """Returns the distances between q, k and v, without the `spared` share of the tokens that differ most.

        It does not matter whether grouped heads were repeated.
        """
        found = {"q": _on_tokens(self.a.problem.q, self.b.problem.q, self._rows, spared)}
        for name in "kv":
            a, b = (
                getattr(side.problem, name)[:, keys].repeat_interleave(side.problem.group, 2)
                for side, keys in zip((self.a, self.b), self._keys, strict=True)
            )
            found[name] = _on_tokens(a, b, self._seen_keys, spared)
        return found

    def outputs(self) -> dict[str, float]:
        return {"out": _on_tokens(self.a.got.out, self.b.got.out, self._rows)}

    def output_gradients(self) -> dict[str, float]:
        a, b = self.a.problem.do, self.b.problem.do
        return {} if a is None or b is None else {"do": _on_tokens(a, b, self._rows)}

    def has_gradient_in_padding(self) -> bool:
        """Returns whether the loss depends on a padding row in which the two outputs differ."""
        differing = (self.a.got.out != self.b.got.out) & ~self._rows[..., None, None]
        return any(do is not None and bool(do[differing].any()) for do in (self.a.problem.do, self.b.problem.do))


def _on_tokens(a: Tensor, b: Tensor, tokens: Tensor, spared: float = 0.0) -> float:
    """Returns the distance of two tensors (B, S, H, D) on some tokens (B, S), less the share that differs most."""
    a, b = a[tokens].double(), b[tokens].double()
    gaps = (a - b).flatten(1).norm(dim=1).nan_to_num(0, 0)  # a token that is not finite is never spared
    kept = gaps.argsort(descending=True)[math.ceil(spared * len(gaps)) :]
    return distance(a[kept], b[kept])


def _both(name: str, a: object, b: object) -> str:
    return f"{name} is {a} in A and {b} in B"


def _keyword(option: Option) -> str:
    return option.keyword or option.name


def _shown(problem: Problem, name: str) -> str:
    """Returns a mask's value, in the same words wherever two values mean the same."""
    value = getattr(problem, name)
    if value == OPTIONS[name].off:
        return "off"
    if name == "causal" and all(queries == keys for queries, keys in problem.lengths):
        return "on"
    return write_value((value[0], 0) if name == "window" and problem.causal != "none" else value)
