"""From a user's arguments to a problem and its outputs in the internal convention."""

import torch
from torch import Tensor

from attncheck.attention.formats.floats import spread
from attncheck.attention.layouts import spelled
from attncheck.cases.case import MAX_ELEMENTS
from attncheck.errors import UsageError
from attncheck.inputs import DTYPES, Outputs, Problem
from attncheck.inputs.append import with_new_rows, with_rope
from attncheck.inputs.placements import RowMap, placement_for
from attncheck.judge import metadata
from attncheck.judge.arguments import APPEND, DESCALES, KEYWORDS, Arguments
from attncheck.judge.layouts import Layouts, arranged


def _rows(given: Arguments, side: str, x: Tensor) -> tuple[tuple[int, ...] | None, RowMap]:
    """Returns each sequence's length, if the call says, and where its rows lie in a packed, padded or paged tensor."""
    lens, room, placement = metadata.lengths(given, side), (x.shape[0], x.shape[1]), placement_for(side, given)
    if not lens:
        return None, RowMap(room)
    longest = max(lens) if placement.token_major else x.shape[1]
    if (elements := len(lens) * longest * x.shape[2] * x.shape[3]) > MAX_ELEMENTS:
        raise UsageError(f"padded to its longest sequence, {side} has {elements:,} elements; judge fewer at a time")
    used = torch.arange(longest, device=x.device) < torch.tensor(lens, device=x.device)[:, None]
    return tuple(lens), placement.rows(given, room, used)


def _refuse(faults: list[str]) -> None:
    if faults:
        listed = f"{len(faults)} things are wrong with this call:" + "".join(f"\n  - {fault}" for fault in faults)
        raise UsageError(faults[0] if len(faults) == 1 else listed)


class Reading:
    """One call, validated. `stored` holds q, k and v as (B, S, H, D) views of what was given, still packed or paged."""

    def __init__(self, given: Arguments) -> None:
        if missing := [name for name in "qkv" if name not in given]:
            raise UsageError(f"{' and '.join(missing)} must be given")
        self.given, self.layouts = given, Layouts.of(given)
        if "t" in self.layouts.q and "cu_seqlens_q" not in given:
            raise UsageError("packed queries need cu_seqlens_q; the layout of a single sequence is shd")
        self.stored = {name: self.layouts.arrange(name, given[name]) for name in "qkv"}
        q, k, v = self.stored.values()
        _refuse(metadata.faults(given, q, k, v))
        (self._q_lens, self.queries), (self._kv_lens, self.keys) = _rows(given, "q", q), _rows(given, "k", k)
        q = self.queries.gather(q)
        if self.keys.slots is None:
            k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
        self.problem = self._with_options(self._operands(q, self.keys.gather(k), self.keys.gather(v)))
        if given.keys() & set(APPEND):
            self.problem = self._with_append(self.problem)

    def _with_append(self, problem: Problem) -> Problem:
        given = self.given
        rope = ("rotary_cos", "rotary_sin", "rotary_interleaved")
        needed = ("k_new", "v_new", *(rope if given.keys() & set(rope[:2]) else ()))
        if missing := [name for name in needed if name not in given]:
            raise UsageError(f"{min(given.keys() & set(APPEND))} needs {' and '.join(missing)}")
        if problem.do is not None or any(x.dtype.itemsize == 1 for x in self.stored.values()):
            raise UsageError("an append is judged only without gradients, and into a cache that is not quantised")
        _refuse(list(metadata.append_faults(given, problem)))
        problem = with_new_rows(problem, self._new_rows("k"), self._new_rows("v"))
        if "rotary_cos" not in given:
            return problem
        return with_rope(problem, given["rotary_cos"], given["rotary_sin"], interleaved=given["rotary_interleaved"])

    def _new_rows(self, name: str) -> Tensor:
        x = arranged(f"{name}_new", self.given[f"{name}_new"], self.layouts.q)
        if x.shape != (shape := (*self.stored["q"].shape[:2], *self.stored[name].shape[2:])):
            raise UsageError(
                f"{name}_new reads as {spelled('bshd')} = {tuple(x.shape)}; one row for each query is {shape}"
            )
        return self.queries.gather(x)

    def written_cache(self, name: str) -> Tensor:
        """Returns the cache of "k" or "v" as it was after the call, shaped like `stored`."""
        x, before = self.given[f"{name}_after"], self.given[name]
        if (x.shape, x.dtype) != (before.shape, before.dtype):
            raise UsageError(f"{name}_after must have the shape and dtype of {name}, the cache before the call")
        return self.layouts.arrange(name, x)

    def _operands(self, *qkv: Tensor) -> Problem:
        # An fp8 cache is dequantised before use, so it is the other inputs that set the precision.
        wide = [x.dtype for x in qkv if x.dtype.itemsize > 1]
        dtype = max(wide, key=lambda dtype: torch.finfo(dtype).eps) if qkv[0].dtype.itemsize > 1 else qkv[0].dtype
        dtype = DTYPES.get(self.given.get("dtype", ""), torch.float32 if dtype == torch.float64 else dtype)
        for_q, for_k, for_v = descales = [self._descale(name, qkv[1]) for name in DESCALES]
        q, k, v = (
            x.float() * spread(descale, x) if name in self.given or x.dtype.itemsize == 1 else x
            for name, x, descale in zip(DESCALES, qkv, descales, strict=True)
        )
        scaled = dtype.itemsize == 1 and any(name in self.given for name in DESCALES)
        descaled = (for_q, for_k, for_v) if scaled else None
        return Problem(q, k, v, dtype, q_lens=self._q_lens, kv_lens=self._kv_lens, descales=descaled)

    def _descale(self, name: str, k: Tensor) -> Tensor:
        x, shape = self.given.get(name, torch.ones(1, device=k.device)).float(), (k.shape[0], k.shape[2])
        if x.numel() != 1 and x.shape not in (shape, shape[1:]):
            raise UsageError(f"{name} has shape {tuple(x.shape)}; expected one number or (batch, KV heads) = {shape}")
        return x.reshape(1) if x.numel() == 1 else x.expand(shape)

    def _with_options(self, problem: Problem) -> Problem:
        given = self.given
        if given.get("dropout") and "keep" not in given:
            raise UsageError("a call with dropout cannot be judged without its mask; run it with dropout 0")
        if "list_block" in given and "index_lists" not in given:
            raise UsageError("list_block needs index_lists")
        mask, bias = self._mask_and_bias(problem)
        special = {"causal": self._causal(problem), "mask": mask, "bias": bias}
        options = {
            option.name: option.from_user(self._by_query(keyword) if option.by_query else given[keyword], problem)
            for keyword, option in KEYWORDS.items()
            if keyword in given and keyword not in special
        }
        return problem.replace(
            **options | special,
            do=self._like("do", "out", problem) if "do" in given else None,
            scale=given.get("scale"),
            bias_grad="dbias" in given,
            dropout=given.get("dropout", 0.0),
            keep=self._scores("keep", problem).bool() if "keep" in given else None,
            quantize=DTYPES.get(given.get("quantize", "")),
            ignore_rows=self._ignored(problem) if "ignore_rows" in given else None,
        )

    def _by_query(self, name: str) -> Tensor:
        """Returns lists with a row for each query as (B, Sq, heads, entries). Axes of size 1 may be left out."""
        x, (batch, length, heads, _) = self.given[name], self.stored["q"].shape
        sizes = [size for size in x.shape[:-1] if size != 1]
        for lists in (1, self.stored["k"].shape[2], heads):
            if x.ndim and sizes == [size for size in (batch, length, lists) if size != 1]:
                return self.queries.gather(x.reshape(batch, length, lists, x.shape[-1]))
        raise UsageError(
            f"{name} has shape {tuple(x.shape)}; expected (batch, query, entry) or (batch, query, KV head, entry),"
            f" with (batch, query) = {(batch, length)}"
        )

    def _causal(self, problem: Problem) -> str:
        causal = self.given.get("causal", "none")
        if causal != "true":
            return causal
        for queries, keys in problem.lengths:
            if queries != keys:
                raise UsageError(
                    f"causal=True is ambiguous where queries and keys differ in number ({queries} and {keys} here)."
                    " Say bottom_right, where the last query sees every key, as in decoding and FlashAttention; or"
                    " top_left, where the first query sees only the first key, as with SDPA's is_causal=True"
                )
        return "top_left"

    def _scores(self, name: str, problem: Problem) -> Tensor:
        x, (batch, _, _, kv_len) = self.layouts.scores(name, self.given[name], self.given["q"]), problem.shape
        if any(size not in (1, full) for size, full in zip(x.shape, problem.shape, strict=True)):
            shape = tuple(self.given[name].shape)
            hint = f"; pass a padding mask as {name}[:, None, None, :]" if shape == (batch, kv_len) else ""
            raise UsageError(
                f"{name} has shape {shape}, which does not broadcast to (batch, head, query, key) ="
                f" {problem.shape}{hint}"
            )
        return x

    def _mask_and_bias(self, problem: Problem) -> tuple[Tensor | None, Tensor | None]:
        """As in SDPA, a mask of floats is added to the scores."""
        mask, bias = (self._scores(name, problem) if name in self.given else None for name in ("mask", "bias"))
        if bias is not None and not bias.is_floating_point():
            raise UsageError(f"bias has dtype {bias.dtype}; it is added to the scores, so pass a boolean one as mask")
        if mask is None or mask.dtype == torch.bool:
            return mask, bias
        binary = bool(((mask == 0) | (mask == 1)).all())
        if not mask.is_floating_point():
            if not binary:
                raise UsageError("mask holds integers other than 0 and 1; pass booleans, True where a key is visible")
            return mask.bool(), bias
        if binary and mask.any() and not mask.all():
            raise UsageError(
                "mask holds the floats 0 and 1; pass mask.bool() to hide keys, or pass it as bias to add it"
            )
        if bias is not None and "dbias" in self.given:
            raise UsageError("dbias cannot be judged beside a mask of floats; pass a boolean mask")
        return None, mask if bias is None else mask.float() + bias

    def _ignored(self, problem: Problem) -> Tensor:
        x, (batch, length, heads, _) = self.given["ignore_rows"], self.stored["q"].shape
        if x.dtype != torch.bool or x.shape not in ((length,), (batch, length), (batch, length, heads)):
            raise UsageError(
                f"ignore_rows is {x.dtype} of shape {tuple(x.shape)}; expected booleans of shape {(batch, length)},"
                " True for each query to leave out"
            )
        return self.queries.gather(x if x.ndim == 3 else x.expand(batch, length)[..., None])

    def _like(self, name: str, source: str, problem: Problem) -> Tensor:
        """A result, or dO, in the problem's shape. `source` is the tensor whose shape it has."""
        q, v = self.stored["q"], self.stored["v"]
        shape = (*q.shape[:3], v.shape[3]) if source == "out" else tuple(self.stored[source].shape)
        x = self.layouts.arrange(name, self.given[name], q.shape[2])
        if x.shape != shape:
            raise UsageError(
                f"{name} has shape {tuple(self.given[name].shape)}, which reads as {spelled('bshd')} ="
                f" {tuple(x.shape)}; the inputs give {shape}"
            )
        if source in "kv" and not placement_for("k", self.given).token_major and len(x) != problem.shape[0]:
            raise UsageError(f"{name} of keys that the batch shares cannot be judged; expand k and v first")
        return (self.keys if source in "kv" else self.queries).gather(x)

    def _lse(self) -> Tensor:
        x, (batch, length, heads, _) = self.given["lse"], self.stored["q"].shape
        if x.shape == self.problem.shape[:3]:
            return x
        sizes = [size for size in x.shape if size != 1]
        for shape, sequence_axis in (((batch, heads, length), 2), ((batch, length, heads), 1)):
            if sizes == [size for size in shape if size != 1]:
                return self.queries.gather(x.reshape(shape).movedim(sequence_axis, 1)).transpose(1, 2)
        raise UsageError(f"lse has shape {tuple(x.shape)}; expected (batch, head, query) = {(batch, heads, length)}")

    def outputs(self) -> Outputs:
        given, problem = self.given, self.problem
        if "out" not in given:
            raise UsageError("out must be given")
        if given["out"].dtype.itemsize == 1:
            raise UsageError("an fp8 output cannot be judged; pass the output as it was before it was quantised")
        if problem.shared_kv and "dv" in given:
            raise UsageError("with shared_kv there is no dv: dk is the gradient of the one tensor, dK + dV")
        sources = {"out": "out", "dq": "q", "dk": "k", "dv": "v"}
        found = {name: self._like(name, source, problem) for name, source in sources.items() if name in given}
        for name, source in (("dbias", problem.bias), ("dsinks", problem.sinks)):
            if name in given:
                if source is None or given[name].numel() != source.numel():
                    raise UsageError(f"{name} needs {name[1:]}, of the same shape")
                found[name] = given[name].reshape(source.shape)
        if len(found) > 1 and problem.do is None:
            raise UsageError(f"judging {', '.join(list(found)[1:])} needs do, the gradient of the output")
        return Outputs(**found, lse=self._lse() if "lse" in given else None)
