"""Helpers that the stubs share. No stub wraps or alters an attention function."""

import functools
import sys
import types

import triton
from triton.runtime.interpreter import InterpretedFunction

AMD_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}  # hints to AMD's compiler; NVIDIA's rejects them


def module(name, **members):
    """Registers a module with these members, so that importing it succeeds."""
    stub = sys.modules[name] = types.ModuleType(name)
    vars(stub).update(members)
    return stub


@functools.cache
def accept_amd_launches():
    """Lets Triton start kernels that were written for AMD's GPUs and for older releases of Triton."""
    for kind in (triton.JITFunction, InterpretedFunction):
        kind.run = _without_amd_options(kind.run)
    autotune = triton.autotune

    def autotune_on_known_keys(configs, key, **options):
        # Triton 3.6 ignores a key that is not an argument of the kernel, and 3.9 rejects it.
        return lambda kernel: autotune(configs, [name for name in key if name in kernel.arg_names], **options)(kernel)

    triton.autotune = autotune_on_known_keys


def _without_amd_options(run):
    @functools.wraps(run)
    def launch(kernel, *arguments, **options):
        hints = AMD_OPTIONS.difference(kernel.arg_names)
        return run(kernel, *arguments, **{name: x for name, x in options.items() if name not in hints})

    return launch
