"""The table of external libraries."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class BackendEntry:
    """Holds what is known of a backend before it is imported."""

    target: str  # module:class, under attncheck.backends for built-in ones
    install: str = ""  # how to get its library
    worker: str = ""  # backends with the same value share a process, and the references computed there
    env: Mapping[str, str] = field(default_factory=dict)  # set in that process before anything is imported
    by_default_on: tuple[str, ...] = ("cpu", "cuda")  # where it runs when no backend is named
    requires: str = ""  # a top-level module: without it, the backend is unavailable and no worker is started
    untested: str = ""  # which parts have never run against the real library


# Adapter file to the package that it imports, where the two differ.
_PACKAGES = {
    "flash_attn_2": "flash_attn",
    "flash_attn_4": "flash_attn",
    "aiter_serving": "aiter",
    "sage": "sageattention",
    "onnx_runtime": "onnxruntime",
}

_NEVER_RUN = ("flash-attn-2-serving", "flashinfer-mla")
_NEVER_RUN_ON_A_GPU = ("aiter-paged", "aiter-extend")
_RUN_ONLY_ON_SERVING = ("flash-attn-3-serving", "aiter-mla", "aiter-sparse-mla")
# A mistake in one of these adapters must not fail a default run.
_ONLY_WHEN_NAMED = (*_NEVER_RUN, *_NEVER_RUN_ON_A_GPU, *_RUN_ONLY_ON_SERVING)
_UNTESTED = {
    **dict.fromkeys(_NEVER_RUN, "untested: never run"),
    **dict.fromkeys(_NEVER_RUN_ON_A_GPU, "untested on a GPU"),
    **dict.fromkeys(_RUN_ONLY_ON_SERVING, "untested outside the serving suite"),
    "flash-attn-2": "untested but for bf16 at dims 33 to 64",
    "flash-attn-3": "untested in fp8 and with softcap",
    "flash-attn-4": "untested but for bf16 at dim 64 and fp16 at dim 128",
    "flashinfer-fa3": "untested in e5m2, with softcap and above dim 128",
    "flashinfer-decode": "untested above dim 128",
    "flashinfer-single": "untested with softcap and above dim 128",
}
# The releases on which the adapters have run, by the name under which a backend reports the version.
_RAN_ON = {
    "flash-attn": "2.8.3.post2",
    "flash-attn-4": "4.0.0b43",
    "xformers": "0.0.36",
    "amd-aiter": "0.1.7.post2.dev18",
    "flashinfer-python": "0.7.8",
    "sageattention": "1.0.6",
    "jax": "0.11.2",
    "onnxruntime": "1.32.0",
}


def untested_releases(versions: Mapping[str, str]) -> list[str]:
    """Returns a warning for each library in a release on which its adapter has not run. Build tags do not count."""
    return [
        f"Its adapter has run on {name} {ran_on}, and this is {version}. A failure may be the adapter's."
        for name, version in versions.items()
        if (ran_on := _RAN_ON.get(name)) and version.partition("+")[0] != ran_on
    ]


def _library(module: str, classes: Mapping[str, str], install: str, **env: str) -> dict[str, BackendEntry]:
    """Returns the entries of one library's backends.

    They get a worker of their own: imports can clash, and patches are global.
    """
    requires = _PACKAGES.get(module, module)
    return {
        name: BackendEntry(
            f"external.{module}:{cls}",
            install,
            module,
            env,
            by_default_on=() if name in _ONLY_WHEN_NAMED else ("cpu", "cuda"),
            requires=requires,
            untested=_UNTESTED.get(name, ""),
        )
        for name, cls in classes.items()
    }


_FLASH_ATTN = "pip install flash-attn --no-build-isolation"
_AMD_TRITON = f"export FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE, then {_FLASH_ATTN}"

LIBRARIES: dict[str, BackendEntry] = {
    **_library("flash_attn_2", {"flash-attn-2": "Compiled", "flash-attn-2-serving": "CompiledServing"}, _FLASH_ATTN),
    **_library(
        "flash_attn_2", {"flash-attn-2-triton": "Triton", "flash-attn-2-triton-decode": "TritonDecode"}, _AMD_TRITON
    ),
    **_library(
        "flash_attn_3",
        {"flash-attn-3": "FlashAttention3", "flash-attn-3-serving": "FlashAttention3Serving"},
        "build hopper/ in github.com/Dao-AILab/flash-attention",
    ),
    **_library("flash_attn_4", {"flash-attn-4": "FlashAttention4"}, "pip install --pre flash-attn-4"),
    **_library(
        "xformers",
        {"xformers-flash": "XformersFlash", "xformers-cutlass": "Cutlass", "xformers-splitk": "XformersSplitK"},
        "pip install xformers mslk-cuda",
        XFORMERS_ENABLE_TRITON="1",
        MSLK_PYTHON_ONLY="1",  # none of these ops is in mslk's compiled library
    ),
    **_library(
        "aiter",
        {"aiter-mha": "Mha", "aiter-mha-v3": "MhaV3", "aiter-decode": "AiterDecode", "aiter-unified": "Unified"},
        "pip install amd-aiter",
    ),
    **_library(
        "aiter_serving",
        {
            "aiter-mla": "AiterMla",
            "aiter-sparse-mla": "SparseMla",
            "aiter-paged": "PagedDecode",
            "aiter-extend": "Extend",
        },
        "pip install amd-aiter",
    ),
    **_library(
        "flashinfer",
        {
            "flashinfer-fa2": "Fa2",
            "flashinfer-fa3": "Fa3",
            "flashinfer-decode": "Decode",
            "flashinfer-single": "Single",
            "flashinfer-mla": "FlashInferMla",
        },
        "pip install flashinfer-python",
    ),
    **_library("sage", {"sage": "Sage"}, "pip install sageattention"),
    **_library(
        "jax",
        {"jax-xla": "Xla", "jax-cudnn": "JaxCudnn"},
        "pip install jax, or 'jax[cuda13]' for a GPU",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",  # it would take three quarters of the GPU's memory
    ),
    **_library(
        "onnx_runtime",
        {"onnx-attention": "Attention", "onnx-mha": "MultiHeadAttention", "onnx-gqa": "GroupQueryAttention"},
        "pip install 'onnxruntime>=1.32' onnx",
        ORT_DISABLE_TELEMETRY="1",
    ),
}
