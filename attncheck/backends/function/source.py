"""Writes the call of a bare function as Python source. The same text is run, and printed in reproducers."""

import ast
import re
from collections.abc import Collection
from dataclasses import fields
from inspect import Parameter

from attncheck.attention import layouts
from attncheck.attention.option import NEVER_OFF
from attncheck.attention.options import OPTIONS
from attncheck.backends.function.binding import Binding, Slot
from attncheck.backends.function.conventions import Conventions
from attncheck.backends.function.roles import DESCALE_ROLES, MATRIX_ROLES, ROLES
from attncheck.backends.function.support import carrier, stored_options
from attncheck.inputs import Call

_Q_SIZES = {"b": "batch", "s": "q_len", "h": "heads", "k": "kv_heads", "g": "group", "d": "dim"}
_OUT_SIZES = _Q_SIZES | {"d": "v_dim"}
_K_SIZES = _Q_SIZES | {"b": "kv_batch", "s": "kv_len", "h": "kv_heads"}
_V_SIZES = _K_SIZES | {"d": "v_dim"}
_MATRIX_INDEX = {"bhqk": "", "bqk": "[:, 0]", "qk": "[0, 0]", "hqk": "[0]", "bk": "[:, 0, 0]"}
_FIELDS = list(dict.fromkeys([*(field.name for field in fields(Call) if field.name != "case"), *OPTIONS]))
_OFFSETS = "torch.arange(batch + 1, dtype=torch.int32, device=q.device) * {}"
# What transformers' attention functions read from the layer that calls them.
_MODULE = (
    "types.SimpleNamespace(num_key_value_groups=group, head_dim=dim, scaling=dim**-0.5, is_causal={causal}, "
    "training={training}, layer_idx=0, config=types.SimpleNamespace())"
)
# Defaults that say "off", so that the parameter can be left out.
_OFF = (None, 0, -1, (-1, -1), [-1, -1], (None, None))


def needs_idle_value(slot: Slot) -> bool:
    """Whether a call that does not use the option must say so."""
    if slot.role is None or not ROLES[slot.role].idle:
        return False
    if slot.required:
        return True
    if slot.role in ("causal", "scale"):  # None may mean "ask the module"; a scale of None means the usual one
        return slot.default is not (False if slot.role == "causal" else None)
    return slot.role not in ("splits", "seed", "deterministic", "enable_gqa") and slot.default not in _OFF


class Writer:
    """The source for one kind of call. `options` are those that it uses, as `support.options_of` names them.

    `checked` source also tests the shapes of what comes back, with helpers that `program` provides.
    """

    def __init__(
        self,
        binding: Binding,
        conventions: Conventions,
        storage: str,
        options: Collection[str],
        splits: int = 0,
        *,
        checked: bool = True,
    ) -> None:
        self.binding, self.conventions, self.storage, self.splits = binding, conventions, storage, splits
        self.options = {*options, *stored_options(binding, storage)}
        self.checked = checked
        self.packed_q, self.packed_k = "packed" in storage, storage == "packed"
        self.layout = {tensor: conventions.layout(tensor, storage) for tensor in ("q", "kv", "out", "lse")}

    def forward(self, *, raw: bool = False) -> list[str]:
        """Lines that end by returning `out`, `lse` and both as the function gave them; or if `raw`, all it gave."""
        binding, lines = self.binding, self._preamble()
        if "out" in binding:
            dtype = ", dtype=torch.bfloat16" if "fp8" in self.options else ""
            lines.append(f"out = q.new_full(({layouts.shape(self.layout['out'], _OUT_SIZES)},), math.nan{dtype})")
        if "lse" in binding:
            shape = layouts.shape(self._lse_buffer_layout, _Q_SIZES)
            lines.append(f"lse = q.new_full(({shape},), math.nan, dtype=torch.float32)")
        lines += self._call("result", "function", binding)
        if raw:
            return [*lines, f"return result, {', '.join(n if n in binding else 'None' for n in ('out', 'lse'))}"]

        wants_lse = "lse" in self.options and self.layout["lse"] != "none"
        for name in ("out", "lse") if wants_lse else ("out",):
            if name not in binding:
                lines.append(f"{name} = {self._item(name)}")
        lines += self._check("out", self.layout["out"], _OUT_SIZES)
        out = layouts.out_of(self.layout["out"], "out", _OUT_SIZES) + "[0]" * self.packed_q
        if not wants_lse:
            return [*lines, f"return {out}, None, (out, None)"]
        padded = self.layout["lse"].endswith("s")  # to a whole number of tiles
        lines += self._check("lse", self.layout["lse"], _Q_SIZES, padded=padded)
        lse = layouts.out_of(self.layout["lse"], "lse" + "[..., :q_len]" * padded, _Q_SIZES, layouts.LSE_AXES)
        lse += "[0]" * self.packed_q + ".double().mul(math.log(2)).to(lse.dtype)" * (
            self.conventions["lse_base"] == "2"
        )
        return [*lines, f"return {out}, {lse}, (out, lse)"]

    def backward(self, binding: Binding) -> list[str]:
        """Lines that call a separate backward function on `state`, and return dq, dk and dv."""
        lines = ["out, lse = state", *self._preamble(), *["do = do[None]"] * self.packed_q]
        gradients = {"dq": ("q", _Q_SIZES), "dk": ("kv", _K_SIZES), "dv": ("kv", _V_SIZES)}
        for name, (tensor, sizes) in gradients.items():
            if name in binding:  # zeros, since backward kernels often accumulate
                lines.append(f"{name} = q.new_zeros({layouts.shape(self.layout[tensor], sizes)})")
        lines += self._call("result", "backward", binding)
        returned = []
        for index, (name, (tensor, sizes)) in enumerate(gradients.items()):
            if name not in binding:
                lines.append(f"{name} = {self._subscript(name, f'[{index}]')}")
            layout = self.layout[tensor]
            lines += self._check(name, layout, sizes)
            gradient = layouts.out_of(layout, name, sizes)
            if "g" in layout and tensor == "kv":
                gradient += ".unflatten(2, (kv_heads, group)).sum(3)"
            returned.append(gradient + "[0]" * (self.packed_q if tensor == "q" else self.packed_k))
        return [*lines, f"return {', '.join(returned)}"]

    @property
    def _lse_buffer_layout(self) -> str:
        usual = {"(bs)hd": "h(bs)", "(bh)sd": "(bh)s"}.get(self.layout["q"], "bhs")
        return usual if self.layout["lse"] == "none" else self.layout["lse"]

    def _preamble(self) -> list[str]:
        """Names the sizes, and describes dense tensors to a function that takes only ragged ones."""
        lines = ["q = q[None]"] * self.packed_q + ["k, v = k[None], v[None]"] * self.packed_k
        lines += [
            "batch, q_len, heads, dim = q.shape",
            "kv_batch, kv_len, kv_heads, v_dim = *k.shape[:3], v.shape[3]",
            "group = heads // kv_heads",
        ]
        if "packed_q" in self.options and not self.packed_q:
            lines.append("cu_seqlens_q = " + _OFFSETS.format("q_len"))
        if "packed_k" in self.options and self.storage == "dense":
            lines.append("cu_seqlens_k = " + _OFFSETS.format("kv_len"))
        elif "packed_k" in self.options and not self.packed_k:
            lines.append("cu_seqlens_k = torch.nn.functional.pad(kv_lens.cumsum(0), (1, 0)).int()")
        if "kv_lens" in self.options and self.storage == "dense":
            lines.append("kv_lens = torch.full((batch,), kv_len, dtype=torch.int32, device=q.device)")
        elif "kv_lens" in self.options and self.packed_k:
            lines.append("kv_lens = cu_seqlens_k.diff()")
        if "module" in self.binding:
            flags = {"causal": "causal" in self.options, "training": "dropout" in self.options}
            lines.append("module = " + _MODULE.format(**flags))
        return lines

    def _call(self, result: str, function: str, binding: Binding) -> list[str]:
        lines, target, training = [], binding.target, "dropout" in self.options
        if target.constructor is not None:
            function = f"{function}({', '.join(self._arguments(binding, constructor=True))})"
            if hasattr(target.function, "train"):
                function += f".to(q.device).train({training})"
        elif target.module is not None:
            lines.append(f"{target.to_module.replace('function', function)}.train({training})")
        lines.append(f"{result} = {function}(")
        return [*lines, *(f"    {argument}," for argument in self._arguments(binding)), ")"]

    def _arguments(self, binding: Binding, *, constructor: bool = False) -> list[str]:
        slots = [slot for slot in binding.slots if slot.constructor == constructor]
        values = [_constant(binding, s) if s.name in binding.args else self._value(s) for s in slots]
        by_position = 0
        for index, (slot, value) in enumerate(zip(slots, values, strict=True)):
            kind = slot.parameter.kind
            # Inputs go by position where they can, since a wrapper may not keep the names that it shows.
            leads = index == by_position and slot.role in ("module", "q", "k", "v") and kind != Parameter.KEYWORD_ONLY
            if value is not None and (kind == Parameter.POSITIONAL_ONLY or leads):
                by_position = index + 1
        pairs = list(zip(slots, values, strict=True))
        arguments = [value or _constant(binding, slot) for slot, value in pairs[:by_position]]
        return arguments + [f"{slot.name}={value}" for slot, value in pairs[by_position:] if value is not None]

    def _value(self, slot: Slot) -> str | None:
        """Source for the argument; None leaves it out."""
        name = slot.role
        if name is None:
            return None
        role = ROLES[name]
        if role.kind == "data":
            return self._data(name)
        if name in MATRIX_ROLES:
            value = self._matrix(name)
        elif role.option in self.options:
            value = self._option(slot, name)
        else:
            value = role.value if role.kind == "size" and (slot.required or not role.option) else None
        if value is not None or not (slot.required or needs_idle_value(slot)):
            return value
        idle = self.conventions[f"idle_{name}"] if role.idle else "None"
        return "None" if idle == NEVER_OFF else idle

    def _data(self, name: str) -> str:
        if name in ("qkv", "kv"):  # the new axis follows the tokens
            axis = len(layouts.groups(self.layout["kv"])) - 2
            return f"torch.stack(({', '.join(map(self._data, name))}), {axis})"
        layout = {"q": "q", "k": "kv", "v": "kv", "do": "out"}.get(name)
        return layouts.into(self.layout[layout], name, keys=layout == "kv") if layout else name

    def _option(self, slot: Slot, name: str) -> str:
        value = ROLES[name].value
        if name == "splits":
            return str(self.splits)
        if name in DESCALE_ROLES and self.conventions["descale_shape"] == "head":
            return f"{value}.expand(len(lengths), kv_heads)"
        if name in ("window_left", "window_right"):
            is_open = self.conventions[f"idle_{name}"] if needs_idle_value(slot) else repr(slot.default)
            return value if is_open == "-1" else f"{is_open} if {value} < 0 else {value}"
        if name in ("window", "sliding_window"):
            return {
                "pair_of_none": "tuple(None if side < 0 else side for side in window)",
                "left": "window[0]",
                "keys": "window[0] + 1",
            }.get(self.conventions["window"], "tuple(window)")
        return value

    def _matrix(self, role: str) -> str | None:
        kind, shape = self.conventions[role], self.conventions[f"{role}_shape"]
        mask, bias = (
            option in self.options and carrier(self.binding, self.conventions, option) == role
            for option in ("mask", "bias")
        )
        # Code that leaves rows without keys undefined expects a finite mask: -inf would spread NaN to its gradients.
        hidden = "-math.inf" if self.conventions["dead_output"] == "zero" else "torch.finfo(q.dtype).min / 2"
        if mask and bias:
            value = f"torch.where(mask, bias, {hidden})"
        elif mask:
            additive = f"torch.where(mask, 0.0, {hidden}).to(q.dtype)"
            value = {"additive": additive, "ones": "mask.to(q.dtype)", "hidden": "(~mask)"}.get(kind, "mask")
        elif bias:
            value = "bias"
        else:
            return None
        if shape == "broadcast":
            return value
        return f"{value}.expand(batch, heads, q_len, kv_len){_MATRIX_INDEX[shape]}.contiguous()"

    def _item(self, name: str) -> str:
        item = self.conventions[f"{name}_item"]
        # A flag may decide whether there is a tuple, and without probing nobody knows.
        if name == "out" and ("return_lse" in self.binding or "out_item" not in self.conventions.known):
            return f"result if isinstance(result, torch.Tensor) else {self._subscript(name, item or '[0]')}"
        return self._subscript(name, item)

    def _subscript(self, name: str, item: str) -> str:
        return f"pick({name!r}, result, lambda result: result{item})" if self.checked and item else f"result{item}"

    def _check(self, name: str, layout: str, sizes: dict[str, str], *, padded: bool = False) -> list[str]:
        return [f"expect({name!r}, {name}, ({layouts.shape(layout, sizes)},), padded={padded})"] * self.checked


def _constant(binding: Binding, slot: Slot) -> str:
    """A value from the user, or a default. One that cannot be written out is looked up when the source runs."""
    value = binding.args.get(slot.name, slot.default)
    try:
        written = ast.literal_eval(repr(value))
        if type(written) is type(value) and written == value:
            return repr(value)
    except (ValueError, SyntaxError, RuntimeError):
        pass
    return f"constants[{slot.name!r}]"


def define(name: str, lines: list[str], *extra: str) -> tuple[str, list[str]]:
    """A function with these lines, and the fields of `Call` that it takes before `extra`."""
    body = "\n".join(f"    {line}" for line in lines)
    read = set(re.findall(r"(?<![\w.'])\w+\b(?!=)", body))  # neither attributes, strings nor keywords
    taken = [field for field in _FIELDS if field in read]
    return f"def {name}({', '.join([*taken, *extra])}):\n{body}\n", taken
