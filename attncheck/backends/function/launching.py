"""Runs a function that may launch Triton kernels: readies the interpreter, and chooses for autotuners."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from attncheck.backends import interpreted
from attncheck.backends.function import without_gpu
from attncheck.backends.refusal import asserts_statically

_Result = TypeVar("_Result")
_running: list["Launcher"] = []  # an autotuner that runs outside a launcher is left alone


class Launcher:
    """`mode` is one of `spec.AUTOTUNE_MODES`."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.interpreted = False  # whether a kernel has run under the interpreter
        self.chosen: dict[str, tuple[int, str]] = {}  # kernel to the index and text of the config that it last ran
        self.configs = 0  # the most that one autotuner of the last run could choose from
        self.autotunes = False
        self._turn = 0
        self._ready = False

    def run(
        self, call: Callable[[], _Result], turn: int = 0, *, repeatable: bool = True, as_cuda: bool = False
    ) -> _Result:
        """Returns the call's result. Autotuners take their config number `turn`, modulo the number of configs."""
        with without_gpu.answering(as_cuda=as_cuda) if interpreted.enabled() else contextlib.nullcontext():
            return self._run(call, turn, repeatable)

    def _run(self, call: Callable[[], _Result], turn: int, repeatable: bool) -> _Result:
        self._prepare()
        self._turn, self.configs = turn, 0
        before = interpreted.launches()
        _running.append(self)
        try:
            result = call()
            # If the call itself imported Triton, it ran on an unmended interpreter and with its own tuning.
            return self._run(call, turn, True) if self._prepare() and repeatable else result
        except Exception:
            if self._prepare() and repeatable:
                return self._run(call, turn, True)
            raise
        finally:
            _running.pop()
            self.interpreted |= interpreted.launches() > before

    def _prepare(self) -> bool:
        """Returns True the first time that Triton is found imported."""
        if self._ready or "triton.runtime.autotuner" not in sys.modules:
            return False
        self._ready = True
        if interpreted.enabled():
            without_gpu.stand_in_for_tritons_driver()
        interpreted.launches()
        _intercept_autotuners()
        return True

    def tune(self, tuner: Any, launch: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from triton.runtime.errors import OutOfResources, PTXASError

        self.autotunes, configs = True, tuner.configs
        try:
            if self.mode == "native" and not interpreted.enabled():  # the interpreter cannot time a kernel
                return launch()
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            allowed = list(tuner.prune_configs(kwargs))
            self.configs = max(self.configs, len(allowed))
            start = self._turn % len(allowed)
            *others, last = allowed[start:] + allowed[:start]
            for config in others:
                tuner.configs = [config]
                try:
                    return launch()
                except Exception as error:  # native tuning passes over such a config too
                    if not isinstance(error, OutOfResources | PTXASError) and not asserts_statically(error):
                        raise
            tuner.configs = [last]
            return launch()
        finally:
            tuner.configs = configs
            if (ran := getattr(tuner, "best_config", None)) is not None:
                self.chosen[tuner.base_fn.__name__] = (configs.index(ran) if ran in configs else 0, _text(ran))


def _text(config: Any) -> str:
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())


@functools.cache
def _intercept_autotuners() -> None:
    from triton.runtime.autotuner import Autotuner

    native = Autotuner.run

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        launch = functools.partial(native, tuner, *args, **kwargs)
        return _running[-1].tune(tuner, launch, args, kwargs) if _running and len(tuner.configs) > 1 else launch()

    Autotuner.run = run
