"""Selects Triton's interpreter and corrects its arithmetic. Importing this module imports neither Triton nor torch."""

from __future__ import annotations

import ast
import functools
import operator
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_OPERATORS = "add sub mul truediv floordiv mod lshift rshift and or xor lt le gt ge eq ne"
_launches = 0


def select() -> None:
    """Choose the interpreter if there is no GPU, unless the choice has already been made."""
    import torch

    if "triton" not in sys.modules and not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")


@functools.cache
def active() -> bool:
    """Returns whether Triton was imported in interpreter mode."""
    select()
    import triton.language as tl
    from triton.runtime.jit import JITFunction

    return not isinstance(tl.zeros, JITFunction)


@functools.cache
def repair() -> frozenset[torch.dtype]:
    """Patch the interpreter, once, for every kernel in this process. Returns the dtypes that it still gets wrong."""
    select()
    from triton.runtime import interpreter

    from attncheck.kernels import language_names, narrow_floats

    _patch_launches(interpreter)
    _patch_scalars(interpreter)
    _patch_boolean_operators(interpreter)
    _patch_constants()
    narrow_floats.patch()
    language_names.patch_extras()
    before = _launches
    unreliable = narrow_floats.unreliable()
    _count(before - _launches)
    return unreliable


def launches() -> int:
    """Returns the number of interpreted launches since `repair`."""
    return _launches


def _count(change: int) -> None:
    global _launches
    _launches += change


def _patch_launches(interpreter: Any) -> None:
    """Counts launches, silences NumPy's warnings about infinities, and skips work that has no effect."""
    import dataclasses

    import numpy as np

    from attncheck.kernels import aggregates, language_names

    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched_modules: set[int] = set()

    def counted_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        _count(1)
        aggregates.mend()
        try:
            with np.errstate(all="ignore"):
                return launch(self, *args, **kwargs)
        finally:
            patched_modules.clear()

    def patch_language_once(function: Any) -> Any:
        # Triton repeats this scan of its own modules at every call of a jit function, which takes most of its time.
        if id(function.__globals__) in patched_modules:
            return None
        patched_modules.add(id(function.__globals__))
        language_names.redirect_aliases(function.__globals__)
        return patch_language(function)

    interpreter.GridExecutor.__call__ = counted_launch
    interpreter._patch_lang = patch_language_once
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # overflow checks are then computed and thrown away
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_scalars(interpreter: Any) -> None:
    """Give scalars the types that the compiler gives them."""
    import numpy as np
    import triton.language as tl

    convert, patch_tensor = interpreter._implicit_cvt, interpreter._patch_lang_tensor

    def convert_argument(argument: Any) -> Any:
        # Left as a Python float, a scale would be rounded to the dtype of the tile that it multiplies.
        if isinstance(argument, float):
            return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
        if isinstance(argument, bool):
            return tl.tensor(interpreter.TensorHandle(np.array([argument]), tl.int1), tl.int1)
        return convert(argument)

    def patch_tensor_index(tensor: Any, scope: Any) -> None:
        # Triton 3.6 calls int() on an array of one element, which NumPy refuses from 2.4 on.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._implicit_cvt = convert_argument
    interpreter._patch_lang_tensor = patch_tensor_index


def _patch_constants() -> None:
    """Makes a module's `tl.constexpr` on the left of a tensor give a tensor, and not a constant that holds one."""
    import triton.language as tl

    def patched(name: str) -> Any:
        of_constants, compute = getattr(tl.constexpr, name), getattr(operator, name)
        return lambda left, x: compute(left.value, x) if isinstance(x, tl.tensor) else of_constants(left, x)

    for name in (f"__{word}__" for word in _OPERATORS.split()):
        setattr(tl.constexpr, name, patched(name))


class _BooleanOperators(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        call = ast.parse(f"_boolean_operator({isinstance(node.op, ast.And)})", mode="eval").body
        assert isinstance(call, ast.Call)
        no_arguments = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        call.args += [ast.Lambda(no_arguments, value) for value in node.values]
        for part in (call, call.func, *call.args):
            ast.copy_location(part, node)
        return call


def _patch_boolean_operators(interpreter: Any) -> None:
    """Makes `and` and `or` work on each element of a block, as the compiler does. Constants still short-circuit."""
    import triton.language as tl

    def boolean_operator(is_and: bool, *operands: Any) -> Any:
        blocks = []
        for operand in operands:
            value = operand()
            if isinstance(value, tl.tensor) and value.shape:
                blocks.append(value != 0)
            elif bool(value) != is_and:
                return value
        return functools.reduce(lambda x, y: x & y if is_and else x | y, blocks) if blocks else value

    transform = interpreter.FunctionRewriter._transform_ast
    interpreter._boolean_operator = boolean_operator  # a rewritten kernel sees the interpreter's globals
    interpreter.FunctionRewriter._transform_ast = lambda self, text: _BooleanOperators().visit(transform(self, text))
