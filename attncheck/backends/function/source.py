"""Writes the call of a bare function as Python source. The same text is run, and printed in reproducers."""

import ast
import re
from collections.abc import Collection
from dataclasses import fields
from inspect import Parameter

from attncheck.attention import layouts
from attncheck.attention.option import NEVER_OFF
from attncheck.attention.options import OPTIONS
from attncheck.backends.function import addressing, departures, serving
from attncheck.backends.function.binding import Binding, Slot
from attncheck.backends.function.conventions import Conventions
from attncheck.backends.function.near_names import copied_name
from attncheck.backends.function.roles import DESCALE_ROLES, INDEX_ROLES, MATRIX_ROLES, ROLES
from attncheck.backends.function.support import carrier
from attncheck.inputs import Call

_Q_SIZES = {"b": "batch", "s": "q_len", "h": "heads", "k": "kv_heads", "g": "group", "d": "dim"}
_OUT_SIZES = _Q_SIZES | {"d": "v_dim"}
_K_SIZES = _Q_SIZES | {"b": "kv_batch", "s": "kv_len", "h": "kv_heads"}
_V_SIZES = _K_SIZES | {"d": "v_dim"}
_MATRIX_INDEX = {"bhqk": "", "bqk": "[:, 0]", "qk": "[0, 0]", "hqk": "[0]", "bk": "[:, 0, 0]"}
_FIELDS = list(dict.fromkeys([*(field.name for field in fields(Call) if field.name != "case"), *OPTIONS]))
_OPTIONAL_DATA = {"lse": "lse", "k_new": "append", "v_new": "append", "qv": "shared_kv"}
# The parts of q and k under shared K and V: the channels that are V's too, and the others.
_PARTS = {"q_nope": ("q", ":v_dim"), "q_pe": ("q", "v_dim:"), "ckv": ("k", ":v_dim"), "kpe": ("k", "v_dim:")}
_SCRATCH_SPLITS = 4  # where a case leaves the choice to a function that must be given room for the parts
_JOINED = {
    "first": "torch.stack(({k}, {v}))",
    "second": "torch.stack(({k}, {v}), 1)",
    "tokens": "torch.stack(({k}, {v}), {after_tokens})",
    "channels": "torch.cat(({k}, {v}), -1)",
    "heads": "torch.stack(({k}, {v}), {head} + 1).flatten({head}, {head} + 1)",
    "pair": "({k}, {v})",
    "shared": "{k}",
}
# For each library of arrays: its import, and a tensor `x` as one of its arrays.
_ARRAYS = {
    "numpy": ("numpy", "x.detach().cpu().numpy()"),
    "jax": (
        "jax.numpy, numpy",
        "jax.numpy.asarray((x.float() if x.is_floating_point() else x).detach().cpu().numpy(), str(x.dtype)[6:])",
    ),
}
_FROM_ARRAYS = (
    "result = torch.utils._pytree.tree_map(lambda x: torch.tensor(numpy.asarray(x, numpy.float32), device=q.device) "
    'if hasattr(x, "__array__") else x, result)'
)
# What transformers' attention functions read from the layer that calls them.
_MODULE = (
    "types.SimpleNamespace(num_key_value_groups=group, head_dim=dim, scaling=dim**-0.5, is_causal={causal}, "
    "training={training}, layer_idx=0, config=types.SimpleNamespace())"
)
# Defaults that say "off", so that the parameter can be left out.
_OFF = (None, 0, -1, (-1, -1), [-1, -1], (None, None))
_NEUTRAL_DEFAULT = (
    "splits",
    "seed",
    "deterministic",
    "enable_gqa",
    "cache_dtype",
    "rotary_interleaved",
    "list_block",
)  # whatever it is


def needs_idle_value(slot: Slot) -> bool:
    """Returns whether a call that does not use the option must say so."""
    if slot.role is None or not ROLES[slot.role].idle:
        return False
    if slot.required:
        return True
    if slot.role in ("causal", "scale"):  # None may mean "ask the module"; a scale of None means the usual one
        return slot.default is not (False if slot.role == "causal" else None)
    return slot.role not in _NEUTRAL_DEFAULT and slot.default not in _OFF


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
        self.options = {*options, *addressing.stored_options(binding, storage)}
        self.fp8 = conventions["fp8"] if "fp8" in self.options else "none"
        self.folds_descale = self.fp8 in ("cache", "folded") and "descale" in self.options and "scale" in binding
        self.asked = set(self.options)
        self.options |= {"scale"} if self.folds_descale or departures.prescales(conventions) else set()
        self.buffers = [name for name in ("out", "lse") if self._is_given(name)]
        self.checked = checked
        self.packed_q, self.packed_k = "packed" in storage, storage == "packed"
        self.layout = {tensor: conventions.layout(tensor, storage) for tensor in ("q", "kv", "out", "lse")}

    def _is_given(self, buffer: str) -> bool:
        return buffer in self.binding and (self.binding[buffer].required or buffer in self.options)

    def forward(self, *, raw: bool = False) -> list[str]:
        """Returns lines that end by returning `out`, `lse` and both as they were given; if `raw`, all that came."""
        return self._with_variables(self._forward(raw))

    def _forward(self, raw: bool) -> list[str]:
        lines = []
        if "out" in self.buffers:
            dtype = ", dtype=torch.bfloat16" if "fp8" in self.options else ""
            lines.append(f"out = q.new_full(({layouts.shape(self.layout['out'], _OUT_SIZES)},), math.nan{dtype})")
        if "lse" in self.buffers:
            shape = layouts.shape(self._lse_buffer_layout, _Q_SIZES)
            lines.append(f"lse = q.new_full(({shape},), math.nan, dtype=torch.float32)")
        lines += self._call("result", "function", self.binding)
        if raw:
            return [*lines, f"return result, {', '.join(n if n in self.buffers else 'None' for n in ('out', 'lse'))}"]

        wants_lse = "lse" in self.options and self.layout["lse"] != "none"
        for name in ("out", "lse") if wants_lse else ("out",):
            if name not in self.buffers:
                lines.append(f"{name} = {self._item(name)}")
        if self.conventions["arrays"] != "torch":  # numpy widens whatever meets a float64 scalar
            lines.append("out = out.to(q.dtype)")
        lines += self._check("out", self.layout["out"], _OUT_SIZES)
        out = departures.result(self.conventions, "out", layouts.out_of(self.layout["out"], "out", _OUT_SIZES))
        out += "[0]" * self.packed_q
        if not wants_lse:
            return [*lines, f"return {out}, None, (out, None)"]
        padded = self.layout["lse"].endswith("s")  # to a whole number of tiles
        lines += self._check("lse", self.layout["lse"], _Q_SIZES, padded=padded)
        lse = layouts.out_of(self.layout["lse"], "lse" + "[..., :q_len]" * padded, _Q_SIZES, layouts.LSE_AXES)
        lse = departures.result(self.conventions, "lse", lse) + "[0]" * self.packed_q
        lse += ".double().mul(math.log(2)).to(lse.dtype)" * (self.conventions["lse_base"] == "2")
        return [*lines, f"return {out}, {lse}, (out, lse)"]

    def backward(self, binding: Binding) -> list[str]:
        """Returns lines that call a separate backward function on `state`, and return dq, dk and dv."""
        lines = ["out, lse = state", *(["do = do[None]"] if self.packed_q else [])]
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
            gradient = departures.result(self.conventions, name, layouts.out_of(layout, name, sizes))
            if "g" in layout and tensor == "kv":
                gradient += ".unflatten(2, (kv_heads, group)).sum(3)"
            returned.append(gradient + "[0]" * (self.packed_q if tensor == "q" else self.packed_k))
        return self._with_variables([*lines, f"return {', '.join(returned)}"], backward=True)

    @property
    def _lse_buffer_layout(self) -> str:
        usual = {"(bs)hd": "h(bs)", "(bh)sd": "(bh)s"}.get(self.layout["q"], "bhs")
        if "packed_q" not in self.options or "paged" in self.options:
            usual = usual.replace("h(bs)", "(bs)h")
        return usual if self.layout["lse"] == "none" else self.layout["lse"]

    def _with_variables(self, body: list[str], *, backward: bool = False) -> list[str]:
        """Returns the body, after lines that name the sizes and that define what else it reads."""
        lines = ["q = q[None]"] if self.packed_q else []
        lines += ["k, v = k[None], v[None]"] if self.packed_k else []
        lines += [
            "batch, q_len, heads, dim = q.shape",
            "kv_batch, kv_len, kv_heads, v_dim = *k.shape[:3], v.shape[3]",
            "group = heads // kv_heads",
            *self._fp8_inputs(),
            *departures.inputs(self.conventions, self.asked, backward=backward),
        ]
        read, defined = _names_in("\n".join(body)), list[str]()
        for name, value in reversed(self._definitions().items()):
            if name in read:
                defined.insert(0, f"{name} = {value}")
                read |= _names_in(value)
        return [*(["import triton.language"] if "triton_dtype" in read else []), *lines, *defined, *body]

    def _definitions(self) -> dict[str, str]:
        flags = {"causal": "causal" in self.options, "training": "dropout" in self.options}
        return {
            **addressing.definitions(self.binding, self.conventions, self.storage, append="append" in self.options),
            **serving.definitions(self.conventions, self.storage),
            "nope_dim": str(serving.NOPE_DIM) if "latent_dim" in self.binding else "v_dim",
            "module": _MODULE.format(**flags),
            "splits": str(self.splits or (_SCRATCH_SPLITS if "split_out" in self.binding else 1)),
            "split_width": "v_dim" if "split_lse" in self.binding else "v_dim + 1",
            "out_dtype": "torch.bfloat16" if "fp8" in self.options else "q.dtype",
            "triton_dtype": "getattr(triton.language, str(out_dtype).removeprefix('torch.'))",
        }

    def _fp8_inputs(self) -> list[str]:
        """Returns lines that give q to a function that has no use for its descale. Each step is exact."""
        lines = ["q = q.bfloat16()"] if self.fp8 == "cache" else []
        if self.folds_descale:
            lines.append("scale = (dim**-0.5 if scale is None else scale) * float(q_descale)")
        elif self.fp8 == "cache" and "descale" in self.options:
            lines.append("q *= q_descale")
        return lines

    def _call(self, result: str, function: str, binding: Binding) -> list[str]:
        lines, target, training = [], binding.target, "dropout" in self.options
        if target.constructor is not None:
            function = f"{function}({', '.join(self._arguments(binding, constructor=True))})"
            if hasattr(target.function, "train"):
                function += f".to(q.device).train({training})"
        elif target.module is not None:
            lines.append(f"{target.to_module.replace('function', function)}.train({training})")
        call = [f"{result} = {function}(", *(f"    {argument}," for argument in self._arguments(binding)), ")"]
        if self.conventions["arrays"] == "torch":
            return [*lines, *call]
        modules, array = _ARRAYS[self.conventions["arrays"]]
        converter = f"as_array = lambda x: {array} if isinstance(x, torch.Tensor) else x"
        return [f"import {modules}", converter, *lines, *call, _FROM_ARRAYS]

    def _arguments(self, binding: Binding, *, constructor: bool = False) -> list[str]:
        slots = [slot for slot in binding.slots if slot.constructor == constructor]
        values = [_constant(binding, s) if s.name in binding.args else self._value(s) for s in slots]
        if self.conventions["arrays"] != "torch":
            values = [value and f"as_array({value})" for value in values]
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
        """Returns source for the argument; None leaves it out."""
        name = slot.role
        if name is None:
            return None
        role = ROLES[name]
        if role.kind == "data":
            option = _OPTIONAL_DATA.get(name)
            return self._data(name) if slot.required or not option or option in self.options else None
        value = None
        if name in MATRIX_ROLES:
            value = self._matrix(name)
            value = f"[{value or ''}]" if slot.name.endswith("biases") and (value or slot.required) else value
        elif (
            role.option in self.options
            or (name == "splits" and "split_out" in self.binding)
            or (role.value and (not role.option or (slot.required and role.kind == "size")))
        ):
            value = self._option(slot, name)
        if value is not None or not (slot.required or needs_idle_value(slot)):
            return value
        idle = self.conventions[f"idle_{name}"] if role.idle else "None"
        if name == "mask" and idle.startswith("q.") and (index := _MATRIX_INDEX.get(self.conventions["mask_shape"])):
            return f"{idle}{index}.contiguous()"
        return "None" if idle == NEVER_OFF else idle

    def _data(self, name: str) -> str:
        if name in ("qkv", "kv"):
            axes, parts = layouts.groups(self.layout["kv"]), {x: self._data(x) for x in name}
            if name == "qkv":
                return f"torch.stack(({', '.join(parts.values())}), {len(axes) - 2})"
            head = next((index for index, axis in enumerate(axes) if "h" in axis), 0)
            return _JOINED[self.conventions["kv_join"]].format(**parts, after_tokens=len(axes) - 2, head=head)
        if "qv" in self.binding and "shared_kv" in self.options:
            name = {"qv": "q_nope", "q": "q_pe", "k": "kpe", "v": "ckv"}.get(name, name)
        if name in _PARTS:
            tensor, channels = _PARTS[name]
            part = f"{tensor}[..., {channels}]"
            part = f"({part}.contiguous() if {tensor}.is_contiguous() else {part})"
            return layouts.into(self.layout["q" if tensor == "q" else "kv"], part)
        if name in ("k_new", "v_new"):
            return layouts.into(self.layout["q"], self._new_rows(name), keys=True)
        if name in ("k", "v"):
            return self._keys(name)
        layout = {"q": "q", "do": "out"}.get(name)
        return layouts.into(self.layout[layout], name) if layout else name

    def _new_rows(self, name: str) -> str:
        if self.fp8 != "cache":
            return name
        return f"({name}.float() * {name[0]}_descale).bfloat16()" if "descale" in self.options else f"{name}.bfloat16()"

    def _keys(self, name: str) -> str:
        layout = self.layout["kv"]
        if (
            self.binding.requires("k_new") and not {"paged", "kv_lens"} & self.options
        ):  # nothing else says where they end
            name += "[:, : kv_len - q_len]"
        source = layouts.into(layout, name, keys=True)
        if "paged" not in self.options or (layouts.memory_order(layout) == "bshd" and layout != "bhds"):
            return source
        if name == "k" and self.conventions["k_words"] == "yes":
            return f"{source}.unflatten(2, (-1, 16 // k.element_size())).transpose(3, 4).contiguous()"
        # Pools are generated token-major. One without strides of its own is made contiguous in the function's order.
        return f"({source}.contiguous() if {name}.is_contiguous() else {source})"

    def _index(self, slot: Slot, value: str) -> str:
        if slot.role == "starts" and self.conventions["starts"] == "batch":
            value += "[:-1]"
        if slot.is_list:
            return f"({value}).tolist()"
        value = f"({value}).cpu()" if copied_name(slot.name) else value
        return f"({value}).long()" if self.conventions["index_dtype"] == "int64" else value

    def _descale(self, name: str) -> str | None:
        if name == "q_descale" and self.fp8 != "all":
            return None
        if self.conventions[f"idle_{name}"] == "1.0":
            return f"float({name})"
        return f"{name}.expand(len(lengths), kv_heads)" if self.conventions["descale_shape"] == "head" else name

    def _option(self, slot: Slot, name: str) -> str | None:
        value = ROLES[name].value
        if name in INDEX_ROLES:
            return self._index(slot, value)
        if name == "table_stride" and "page_table" in self.binding:  # of the table as it is passed
            return f"{self._index(self.binding['page_table'], 'table')}.stride(0)"
        if name in DESCALE_ROLES:
            return self._descale(name)
        if name == "splits" and ("max_splits" in self.binding or "tensor" in slot.types):
            return "torch.full((len(lengths),), splits, dtype=torch.int32, device=q.device)"
        if name == "q_offset" and self.conventions["q_offset"] == "tensor":
            return f"torch.full((1,), {value}, dtype=torch.int32, device=q.device)"
        if name == "alibi" and self.conventions["alibi_shape"] == "batch":
            return "alibi.expand(len(lengths), heads).contiguous()"
        if name in ("window_left", "window_right"):
            is_open = self.conventions[f"idle_{name}"] if needs_idle_value(slot) else repr(slot.default)
            return value if is_open == "-1" else f"{is_open} if {value} < 0 else {value}"
        if name in ("window", "sliding_window"):
            return {
                "pair_of_none": "tuple(None if side < 0 else side for side in window)",
                "left": "window[0]",
                "keys": "window[0] + 1",
                "width": "2 * window[0] + 1",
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
    """Returns a value from the user, or a default. One that cannot be written out is looked up when the source runs."""
    value = binding.args.get(slot.name, slot.default)
    try:
        written = ast.literal_eval(repr(value))
        if type(written) is type(value) and written == value:
            return repr(value)
    except (ValueError, SyntaxError, RuntimeError):
        pass
    return f"constants[{slot.name!r}]"


def _names_in(source: str) -> set[str]:
    return set(re.findall(r"(?<![\w.'])\w+\b(?!=)", source))  # neither attributes, strings nor keywords


def define(name: str, lines: list[str], *extra: str) -> tuple[str, list[str]]:
    """Returns a function with these lines, and the fields of `Call` that it takes before `extra`."""
    body = "\n".join(f"    {line}" for line in lines)
    read = _names_in(body)
    taken = [field for field in _FIELDS if field in read]
    return f"def {name}({', '.join([*taken, *extra])}):\n{body}\n", taken
