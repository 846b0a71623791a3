"""The pytest plugin, as installed. Runs that judge kernels are few, since each starts a worker."""

from xml.etree import ElementTree

import pytest
from run.ci_project import CONFIG, KERNEL, write_project

from attncheck.results.store import load_report

QUICKLY = ("--attncheck-device", "cpu", "--attncheck-diagnosis-seconds", "0")
SUITE = ("--attncheck-config", "ci.toml")
RETURN = "    return out.to(q.dtype)"
FIRST = "attncheck::mine.py:attention[dtype=bf16,q_len=24,kv_len=64,heads=2,dim=32]"


@pytest.fixture
def project(pytester, monkeypatch):
    """Other installed plugins stay out, which makes a run start sooner."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p attncheck")  # by its entry point
    write_project(pytester.path)
    return pytester


def run(project, *args):
    """In a new process, since pytester's own runs unload the modules that they import."""
    return project.runpytest_subprocess(*args, timeout=300)


def collected(project, *args):
    return [line for line in run(project, "--collect-only", "-q", *args).outlines if "::" in line]


def test_it_costs_nothing_when_unused(project):
    project.makepyfile("""
        import sys

        def test_little_is_loaded(request):
            plugin = "attncheck.pytest_plugin"
            ours = {name for name in sys.modules if name.startswith("attncheck")}
            assert ours == {"attncheck", "attncheck.errors", plugin, plugin + ".declaration"}
            assert not {"torch", "numpy", "rich", "msgspec"} & set(sys.modules)
    """)
    run(project).assert_outcomes(passed=1)


def test_collection_needs_no_torch(project):
    project.makeconftest("import sys; sys.modules['torch'] = None")
    project.makepyfile(
        test_own="""
        import attncheck, pytest

        anything = attncheck.suite(lambda q, k, v: q, "sdpa-math", config={"cases": ["q_len=3", "q_len=5"]})

        @pytest.mark.attncheck("ci.toml", select="kv_len=192")
        def test_mine(attncheck_case): ...
        """
    )
    ids = collected(project, *SUITE)
    assert FIRST in ids and "attncheck::mine.py:attention[top-up]" in ids
    assert "test_own.py::anything::<lambda>[dtype=fp32,q_len=3,kv_len=128,dim=32]" in ids
    assert "test_own.py::test_mine[dtype=fp32,batch=3,q_len=24,kv_len=192,dim=32]" in ids
    assert len(ids) == 14 + 4 + 1


def test_ini_settings_are_relative_to_their_file_and_stay_out_of_chosen_tests(project, monkeypatch):
    project.makeini("[pytest]\nattncheck_config = ci.toml\nattncheck_select = kv_len=64")
    project.makepyfile(**{"sub/test_other": "def test_other(): ..."})
    monkeypatch.chdir(project.path / "sub")
    assert len(collected(project)) == 1 + 4 + 1
    assert len(collected(project, "test_other.py")) == 1
    assert len(collected(project, "test_other.py", "--attncheck-select", "dtype=fp32")) == 1 + 1 + 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("--attncheck-config", "nope.toml"), "no config file or shipped config named 'nope.toml'"),
        ((*SUITE, "--attncheck-timeout", "soon"), "timeout takes a number of seconds, got 'soon'"),
        ((*SUITE, "--attncheck-select", "dim=5"), "has no case that matches dim=5"),
    ],
)
def test_bad_options_are_usage_errors(project, args, message):
    result = run(project, *args)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str() and "Traceback" not in result.stderr.str()


def test_every_status_beside_an_ordinary_test(project):
    crash = "    if q.shape[2] == 40 and k.shape[2] == 64:\n        __import__('ctypes').string_at(0)\n"
    write_project(project.path, KERNEL.replace(RETURN, crash + RETURN))
    project.makepyfile("def test_ordinary(): ...")
    project.makefile(".toml", ci=CONFIG.replace("top_up = true", ""))
    project.makefile(".toml", known='format = 1\n[[fault]]\ncase = "q_len=40,kv_len=100"\nreason = "lost tile"')
    options = ("--attncheck-known", "known.toml", "--attncheck-select", "dtype!=bf16", "--attncheck-out", "out")
    options += ("--attncheck-device", "cpu", "--attncheck-diagnosis-seconds", "0.5")
    result = run(project, *SUITE, *options, "-rsx", "--junitxml", "pytest.xml")
    assert result.ret == 1
    assert result.parseoutcomes()["failed"] == 2 and result.parseoutcomes()["xfailed"] == 1
    result.stdout.fnmatch_lines(
        ["FAIL  mine.py:attention  forward", "  cause *partial tile*", "  rerun     attncheck*"]
    )
    result.stdout.fnmatch_lines(["CRASH  mine.py:attention  forward", "*SIGSEGV*"])
    result.stdout.fnmatch_lines(["SKIPPED*unsupported: *half precision only", "XFAIL*kv_len=100*lost tile"])
    summary = load_report(project.path / "out").summary
    assert [summary[status] for status in ("fail", "crash", "known", "unsupported")] == [2, 1, 2, 2]
    ordinary = ElementTree.parse(project.path / "pytest.xml").find(".//*[@name='test_ordinary']")
    assert ordinary is not None and not len(ordinary)


def test_a_backend_without_a_judged_case_fails_the_session(project):
    result = run(project, *SUITE, *QUICKLY, "--attncheck-assume", "dim=5")
    result.assert_outcomes(skipped=14)
    assert result.ret == 1 and "no case was judged for mine.py:attention" in result.stdout.str()


def test_a_backend_that_cannot_be_loaded_fails_once(project):
    write_project(project.path, "import no_such_module")
    result = run(project, *SUITE, *QUICKLY)
    result.assert_outcomes(failed=1, skipped=13)
    assert "No module named 'no_such_module'" in result.stdout.str()


DECLARED = """
import attncheck

def kernel(q, k, v):
    import torch
    {first}
    scores = q.float() @ k.float().transpose(-1, -2) * q.shape[-1] ** -0.5
    out = scores.softmax(-1) @ v.float() * (2 if q.shape[2] == 3 else 1)
    {last}
    return out.to(q.dtype)

grid = {{"dtype": "fp16", "q_len": [3, 20, 30, 40, 50]}}
test_suite = attncheck.suite(kernel, config={{"grid": [grid]}}, checks="forward")
"""


def test_a_declared_suite_fails_only_on_regressions_from_its_baseline(project):
    file = project.makepyfile(test_kernel=DECLARED.format(first="", last=""))
    run(project, *QUICKLY, "--attncheck-out", "old").assert_outcomes(passed=4, failed=1)
    assert load_report(project.path / "old/test_kernel.test_suite").summary["fail"] == 1

    worse = "out = out * {30: 2, 40: 1 + 2**-11}.get(q.shape[2], 1)"
    file.write_text(DECLARED.format(first="assert q.shape[2] != 20", last=worse))
    # Under xdist, the controller learns of the suite from its workers.
    result = run(project, *QUICKLY, "--attncheck-baseline", "old", "-p", "xdist", "-n", "1", "-rx")
    result.assert_outcomes(passed=1, xfailed=1, failed=3)
    result.stdout.fnmatch_lines(["LOST  kernel*", "FAIL  kernel*", "GREW  kernel*", "Regressed*", "*in the baseline*"])

    # Tests that are left out are not lost.
    result = run(project, *QUICKLY, "--attncheck-baseline", "old", "-k", "not 20 and not 30 and not 40")
    result.assert_outcomes(passed=1, xfailed=1, deselected=3)
    assert result.ret == 0


def test_the_fixture_judges_outputs_and_gradients(project):
    project.makepyfile("""
        import pytest, torch
        from torch.nn.functional import scaled_dot_product_attention as sdpa

        pytestmark = pytest.mark.attncheck({"cases": ["q_len=9,kv_len=70,heads=2", "dtype=bf16,causal=top_left"]})

        def attention(call, **options):
            q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
            return sdpa(q, k, v, is_causal=call.is_causal, **options).transpose(1, 2)

        def test_right(attncheck_case):
            attncheck_case.assert_close(attention(attncheck_case.inputs(layout="bhsd", gradients=True)))

        def test_wrong_scale(attncheck_case):
            attncheck_case.assert_close(attention(attncheck_case.inputs(), scale=1))

        def test_wrong_gradient(attncheck_case):
            call = attncheck_case.inputs(gradients=True)
            call.k.register_hook(lambda dk: 2 * dk)
            attncheck_case.assert_close(attention(call))
    """)
    result = run(project, "--attncheck-device", "cpu", "-rp")
    result.assert_outcomes(passed=2, failed=4)
    result.stdout.fnmatch_lines(["E*FAIL  dtype=fp32,q_len=9*", "E* cause *scale*", "E* dk  *", "PASSED*test_right*"])
