"""Lets Triton kernels start on a device that they were not written for. No library file is edited."""

import types

import torch

ON_GPU = torch.cuda.is_available()
AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")  # launch options that only AMD's compiler knows


def allow_cpu():
    """Without a GPU, answers the wrappers' questions about one, as an H100 would."""
    if ON_GPU:
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):  # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too
    torch.Tensor.is_cuda = True
    torch.cuda.current_device = lambda: None
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(multi_processor_count=132)


def allow_amd_kernels():
    """Drops AMD's launch options, and autotuning keys that name no argument. Call it before importing the library."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.interpreter import InterpretedFunction

    kernel_type = triton.JITFunction if ON_GPU else InterpretedFunction
    launch, autotune = kernel_type.run, triton.autotune

    def run(kernel, *args, **options):
        dropped = set(AMD_OPTIONS) - set(kernel.arg_names)
        return launch(kernel, *args, **{name: x for name, x in options.items() if name not in dropped})

    def tune(configs, key, **options):
        return lambda kernel: autotune(configs, [name for name in key if name in kernel.arg_names], **options)(kernel)

    kernel_type.run, triton.autotune = run, tune
    if not ON_GPU:
        target = GPUTarget("cpu", "interpreter", 32)
        driver = types.SimpleNamespace(get_current_target=lambda: target, get_benchmarker=lambda: None)
        triton.runtime.driver.set_active(driver)
