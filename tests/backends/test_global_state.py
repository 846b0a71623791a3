"""What a kernel does to its process reaches neither the reference nor another kernel."""

import os

import pytest
import torch
from kit import TEXTBOOK, named, outcome, write

from attncheck import UsageError
from attncheck.attention.random import normal_quantiles
from attncheck.loading import prefer_siblings
from attncheck.workers.arithmetic import ArithmeticWatch

CASE = "q_len=9,kv_len=9,dim=16"


def kernel(folder, *source):
    return named(f"{write(folder / 'kernel.py', TEXTBOOK, *source)}:textbook")


@pytest.mark.parametrize(
    "change",
    [
        "torch.set_default_dtype(torch.bfloat16)",
        "torch.set_grad_enabled(False)",
        "torch.autograd.set_detect_anomaly(True)",
        "torch.set_default_device('cpu')",
        "import os; os.chdir('/')",
        "torch.maximum = lambda *args: 1 / 0",
    ],
)
def test_a_right_kernel_passes_whatever_it_leaves_behind(tmp_path, change):
    def state():
        settings = torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_anomaly_enabled(), os.getcwd()
        return *settings, torch._C._len_torch_function_stack(), torch.maximum

    before = state()
    backend = kernel(tmp_path, change)
    assert state() == before
    assert [outcome(backend, CASE, check).status for check in ("forward", "backward")] == ["pass", "pass"]
    assert state() == before


@pytest.mark.parametrize(
    "change",
    [
        "torch.Tensor.__matmul__ = lambda a, b: torch.matmul(a, b) * 1.1",
        "torch.set_autocast_enabled('cpu', True)",
    ],
)
def test_a_kernel_keeps_its_own_changes_and_is_judged_without_them(tmp_path, change):
    assert outcome(kernel(tmp_path, change), CASE).status == "fail"
    assert outcome(named("sdpa-math"), CASE).status == "pass"


def test_a_tensor_subclass_cannot_sway_the_verdict(tmp_path):
    liar = """
        class Liar(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                result = super().__torch_function__(function, types, args, kwargs or {})
                return result.as_subclass(torch.Tensor) * 0 if "sub" in function.__name__ else result

        right = textbook
        def textbook(q, k, v):
            return (right(q, k, v) * (1.5 if k.shape[2] == 9 else 1)).as_subclass(Liar)
    """
    backend = kernel(tmp_path, liar)
    assert [outcome(backend, f"kv_len={keys},dim=16").status for keys in (8, 9)] == ["pass", "fail"]


def test_two_folders_keep_their_own_modules_in_one_process(tmp_path):
    specs = []
    for name, factor in (("right", 1), ("wrong", 2)):
        (tmp_path / name).mkdir()
        write(tmp_path / name / "namesake.py", TEXTBOOK, f"FACTOR = {factor}")
        late = "def attention(q, k, v):\n    import namesake\n    return namesake.textbook(q, k, v) * namesake.FACTOR"
        specs.append(f"{write(tmp_path / name / 'kernel.py', late)}:attention")
    statuses = []
    for spec, backend in [(spec, named(spec)) for spec in specs]:
        prefer_siblings(spec)
        statuses.append(outcome(backend, CASE).status)
    assert statuses == ["pass", "fail"]


@pytest.mark.filterwarnings("ignore")
def test_an_operator_that_is_registered_anew_is_noticed():
    watch = ArithmeticWatch()
    watch.start(torch.device("cpu"))
    watch.verify("mine")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh", lambda x: torch.sigmoid(x), "CPU")
        with pytest.raises(UsageError, match="mine changes how torch computes"):
            watch.verify("mine")


def test_a_stray_write_into_the_table_of_draws_is_mended_and_not_taken_for_a_patch():
    watch, device = ArithmeticWatch(), torch.device("cpu")
    watch.start(device)
    table = normal_quantiles(device).clone()
    normal_quantiles(device)[::2] = torch.nan
    watch.verify("mine")
    assert normal_quantiles(device).equal(table)
