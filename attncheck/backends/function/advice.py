"""What to tell a user whose function accepted no call."""

import re

from attncheck.backends.function.first_call import CallSearch
from attncheck.backends.refusal import describe
from attncheck.errors import is_out_of_memory

_LACKING = re.compile(r"SimpleNamespace' object has no attribute '(\w+)'")
_MODULE_WRAPPER = """It reads module.{lacks}, which its stand-in lacks. Name a wrapper that sets it, as in:
  def with_{lacks}(module, q, k, v, attention_mask, scaling, {lacks}):
      module.{lacks} = {lacks}
      return {name}(module, q, k, v, attention_mask, scaling=scaling)"""
_NUMPY = re.compile(r"\b(ndarray|numpy|np\.\w+)")
_NUMPY_WRAPPER = """If it works on numpy's arrays, name this wrapper, with any options that it should pass on:
  def on_tensors(q, k, v):
      return torch.as_tensor({name}(*(x.detach().cpu().float().numpy() for x in (q, k, v)))).to(q)"""


def cannot_call(label: str, search: CallSearch) -> str:
    distinct: dict[str, str] = {}
    for case, layout, error in search.errors:
        distinct.setdefault(describe(error), f"{layout}, {case}")
    shown = [f"  {error} (layout {where})" for error, where in list(distinct.items())[:3]]
    found = [f"{label} could not be called in {len(search.errors)} tries:", *shown]
    if all(is_out_of_memory(error) for *_, error in search.errors):
        return "\n".join([*found, "Memory ran out even on the smallest calls. Free some, or run with --workers 1."])
    hints = [
        'Declare what it takes, as in @attncheck.backend(layout="bshd", dtypes=["bf16"], dims=[96], '
        'assume="q_len==kv_len"), or wrap it in a function of q, k and v.'
    ]
    name = getattr(search.binding.target.function, "__name__", "function")
    if any(_NUMPY.search(text) for text in (*distinct, search.binding.target.source)):
        hints.insert(0, _NUMPY_WRAPPER.format(name=name))
    if lacking := next(filter(None, map(_LACKING.search, distinct)), None):
        hints.insert(0, _MODULE_WRAPPER.format(name=name, lacks=lacking[1]))
    if names := search.binding.untested:
        hints.append(f"These keep their defaults unless given: {' '.join(f'--arg {name}=VALUE' for name in names)}")
    if search.prober.device.type == "cpu":
        hints.append("It was called with CPU tensors; if it needs a GPU, run with --device cuda.")
    return "\n".join([*found, *hints])
