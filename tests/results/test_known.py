from collections import Counter

import pytest
from msgspec.structs import replace
from report.samples import CASES, report, result, results

from attncheck.errors import UsageError
from attncheck.results.known import apply_known, matches_known
from attncheck.results.known_file import KnownFault, load_known, shipped_known_path
from attncheck.results.known_writing import write_known
from attncheck.results.model import BackendInfo, Environment
from attncheck.results.summary import exit_status

PLAIN = CASES[0]  # every other case of its dtype and lengths only adds axes to its id
FAILING = report(results(lambda case: case.kv_len == 113 and case.group > 1))
PASSING = report(results())


@pytest.fixture
def entry(tmp_path):
    def load(body, reason='reason = "upstream bug"'):
        (tmp_path / "known.toml").write_text(f"format = 1\n[[fault]]\n{reason}\n{body}\n")
        return load_known([tmp_path / "known.toml"])

    return load


def statuses(finished):
    return set(Counter(each.status for each in finished.results))


def test_a_listed_fault_is_known_and_the_passes_beside_it_stay(entry):
    faults = entry('case = "kv_len=113"')
    listed = apply_known(FAILING, faults)
    assert statuses(listed) == {"pass", "known"}
    assert {(r.observed, r.known) for r in listed.results if r.status == "known"} == {("fail", "upstream bug")}
    assert (exit_status(listed), listed.warnings, listed.summary["fail"]) == (0, [], 0)
    assert apply_known(listed, faults) == listed
    assert apply_known(listed, []) == FAILING


@pytest.mark.parametrize(
    ("body", "matches"),
    [
        ('backend = "mi*"', True),
        ('backend = ["other", "mine.py:attention"]', True),
        ('backend = "other"', False),
        ('check = ["lse", "forward"]', True),
        ('check = "backward"', False),
        ('case = ["dim=8", "seqlen_k=113"]', True),
        ('case = "kv_len=128"', False),
        ('device = "cuda"', True),
        ('device = "h100"', True),
        ('device = "cpu"', False),
        ('status = "crash"', False),
        ('versions = { torch = "2.11", Triton = ">=3.6,<3.7" }', True),
        ('versions = { torch = "==2.11.0" }', True),
        ('versions = { torch = "2.1" }', False),
        ('versions = { absent = ">=0" }', False),
    ],
)
def test_scope(entry, body, matches):
    faults, failure = entry(body), next(each for each in FAILING.results if each.status == "fail")
    assert matches_known(faults, failure, FAILING.backends[0], FAILING.environment) == matches
    assert ("known" in statuses(apply_known(FAILING, faults))) == matches


@pytest.mark.parametrize(
    ("installed", "wanted", "matches"),
    [
        ("2.13.0.dev20260101+cu130", ">=2.13", True),
        ("2.13.0a0+git1a2b", "2.13", True),
        ("2.13.0.dev20260101", "<2.13", False),
        ("4.0.0b5", "<4.0.0b7", True),
        ("4.0.0b9", "<4.0.0b7", False),
        ("2.8.3.post1", "<=2.8.3", True),
        ("unknown", ">=0", False),
    ],
)
def test_versions_of_a_backend(entry, installed, wanted, matches):
    info = BackendInfo("mine", "mine", versions={"flash_attn": installed})
    faults = entry(f'versions = {{ flash-attn = "{wanted}" }}')
    assert matches_known(faults, result(PLAIN, "fail"), info, Environment()) == matches


@pytest.mark.parametrize(
    ("wanted", "installed", "note"),
    [
        ("2.11", "2.11.1", False),
        ("2.11", "2.14.0.dev1+cu130", True),
        ("2.11", "2.10.0", None),
        (">=2.11,<2.13,!=2.15.0", "2.13.0", True),
        (">=2.11,<2.13,!=2.15.0", "2.15.0", None),
        ("==4.0.0b43", "4.0.0b44", True),
        ("==4.0.0b43", "4.0.0b42", None),
        ("===unknown", "unknown", False),
        ("===unknown", "3.0.0", True),
    ],
)
def test_a_symptom_holds_on_newer_releases_with_a_note(entry, wanted, installed, note):
    run = replace(FAILING, backends=[BackendInfo("mine", "mine", versions={"lib": installed})])
    versions = f'versions = {{ lib = "{wanted}" }}'
    reasons = {None: "", False: "upstream bug", True: f"upstream bug (listed for a release before lib {installed})"}
    assert {r.known for r in apply_known(run, entry(f'{versions}\nwrong = "out"')).results} == {"", reasons[note]}
    assert apply_known(run, entry(versions)).ok == (note is False)
    assert not apply_known(run, entry(f'{versions}\nnot_finite = "out"')).ok


def test_cuda_is_not_rocm(entry, tmp_path):
    amd = replace(FAILING, environment=Environment("cuda", "AMD Instinct MI300X", versions={"hip": "7.0"}))
    assert [apply_known(amd, entry(f'device = "{kind}"')).ok for kind in ("cuda", "rocm")] == [False, True]
    write_known(amd, tmp_path / "written.toml")
    written = load_known([tmp_path / "written.toml"])
    assert [apply_known(each, written).ok for each in (FAILING, amd)] == [False, True]


def test_an_entry_that_wholly_passes_is_fixed_with_a_warning(entry):
    faults = entry('case = "kv_len=113"')
    listed = apply_known(PASSING, faults)
    assert listed.summary["fixed"] == sum(case.kv_len == 113 for case in CASES)
    assert ["is fixed" in warning for warning in listed.warnings] == [True]
    assert apply_known(listed, faults) == listed
    assert statuses(apply_known(report(results(), select="group=1"), faults)) == {"pass"}
    assert apply_known(PASSING, entry('case = "kv_len=113"\nflaky = true')) == PASSING


def test_an_exact_id_is_fixed_while_others_still_fail(entry):
    listed = apply_known(FAILING, entry(f'case = ["kv_len=113", "{PLAIN}"]'))
    assert [each.case for each in listed.results if each.status == "fixed"] == [PLAIN.id]


def test_only_a_users_entry_goes_stale(entry):
    (warning,) = apply_known(PASSING, entry('case = "dim=8"')).warnings
    assert "known.toml: fault 1 is stale" in warning
    assert not apply_known(report(results(), checks=["forward"]), entry('check = "backward"')).warnings
    assert not apply_known(PASSING, entry('case = "dim=8"\ndevice = "cpu"')).warnings
    shipped = [KnownFault("all", shipped=True), KnownFault("none", checks=("lse",), shipped=True)]
    assert apply_known(PASSING, shipped) == PASSING
    assert all(fault.shipped for fault in load_known([shipped_known_path()]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('bakend = "a"', "unknown key 'bakend'; did you mean 'backend'"),
        ('check = "bakward"', "check: .*did you mean 'backward'"),
        ('case = "kv_lenn=3"', "case: .*did you mean 'kv_len'"),
        ('cases = ["kv_len>3"]', "cases: case id"),
        ("cases = []", "cases: expected text"),
        ('status = "failed"', "status: .*did you mean 'fail'"),
        ('flaky = "often"', "flaky: expected true or false"),
        ("versions = { torch = 2.10 }", "versions: torch: write the version in quotes"),
        ('versions = { torch = "newest" }', "versions: torch: 'newest' is not a version range"),
        ('versions = "2.11"', "versions: expected a table"),
        ('wrong = "outt"', "wrong: unknown tensor 'outt'; did you mean 'out'"),
        ("max_error = 0.1", "max_error: expected a positive number for each tensor"),
        ("mean_error = { out = nan }", "mean_error: expected a positive number"),
        ("max_error = { dqq = 1 }", "max_error: unknown tensor 'dqq'"),
    ],
)
def test_errors_name_the_file_the_entry_and_the_key(entry, body, message):
    with pytest.raises(UsageError, match=f"known.toml: fault 1: {message}"):
        entry(body)


def test_a_reason_and_a_known_format_are_required(entry, tmp_path):
    with pytest.raises(UsageError, match="reason is missing"):
        entry('backend = "a"', reason="")
    (tmp_path / "new.toml").write_text("format = 2\nnovel = 1")
    with pytest.raises(UsageError, match="reads format 1"):
        load_known([tmp_path / "new.toml"])


def test_yaml_as_people_type_it(tmp_path):
    text = "\ufeffformat: 1\r\nFaults:\r\n- reason: old\r\n  case: dtype=torch.bfloat16; dtype=half\r\n  flaky: no\r\n"
    (tmp_path / "known.yaml").write_bytes((text + "  versions: {torch: 2.11}\r\n").encode())
    assert statuses(apply_known(FAILING, load_known([tmp_path / "known.yaml"]))) == {"pass", "known"}


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("k.toml", ""),
        ("k.yaml", ""),
        ("k.toml", '# ours\r\nformat = 1\r\n[[fault]]\r\nreason = "old"  # why\r\ndevice = "cpu"\r\n'),
        ("k.yaml", "# ours\nfault:\n- reason: old  # why\n  device: cpu\nformat: 1\n"),
        ("k.yml", "fault:\n    -   reason: old\n        device: cpu\n"),
    ],
)
def test_written_entries_list_exactly_the_faults_and_keep_what_was_there(tmp_path, name, before):
    path = tmp_path / name
    if before:
        path.write_bytes(before.encode())
    failing = report(results(lambda case: case == PLAIN, "error", reason='a "b" \\ \x1b\x7f\n😀', backend="k[0]"))
    assert write_known(failing, path) == 1
    after = path.read_bytes().decode()
    assert set(before.splitlines(keepends=True)) <= set(after.splitlines(keepends=True))
    assert exit_status(apply_known(failing, load_known([path]))) == 0
    everything = replace(failing, results=[replace(each, status="error") for each in failing.results])
    assert apply_known(everything, load_known([path])).summary["known"] == 1
    assert write_known(failing, path) == 0
    assert path.read_bytes().decode() == after


@pytest.mark.parametrize("text", ['fault = [{ reason = "inline", device = "cpu" }]', "[[fault"])
def test_a_file_that_cannot_be_added_to_is_left_alone(tmp_path, text):
    (tmp_path / "k.toml").write_text(text)
    with pytest.raises(UsageError, match=r"k\.toml"):
        write_known(FAILING, tmp_path / "k.toml")
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
