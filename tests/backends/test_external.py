"""What happens when a library is missing, broken or another one. No real library is needed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attncheck.backends.base import Backend
from attncheck.backends.external import flashinfer, translate
from attncheck.backends.external.libraries import LIBRARIES, untested_releases
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec, entries
from attncheck.budget.precision import Precision
from attncheck.cases import Case, Selector
from attncheck.cases.checks import CHECKS
from attncheck.cases.features import FEATURES
from attncheck.errors import Unsupported
from attncheck.inputs import DTYPES, build_problem, store
from attncheck.loading import load_object

DOCS = Path(__file__).parents[2] / "docs"
# Setting up touches no GPU before the import has succeeded, so this works on any machine.
CUDA = torch.device("cuda")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts packages with the given sources in front of any real ones."""
    monkeypatch.setattr("attncheck.backends.external.triton_library._accept_amd_kernels", lambda interpreted: None)
    monkeypatch.delenv("FLASH_ATTENTION_TRITON_AMD_ENABLE", raising=False)
    roots = {entry.requires for entry in LIBRARIES.values()} | {"flash_attn_interface"}

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in roots]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)

    def write(sources):
        for package, source in sources.items():
            folder = tmp_path.joinpath(*package.split("."))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in loaded():
        del sys.modules[name]


def reason(name):
    with pytest.raises(Unsupported) as caught:
        load_backend(BackendSpec.parse(name), CUDA)
    assert LIBRARIES[name].install in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_missing_library_is_unavailable_with_an_install_hint(name, install, monkeypatch):
    for package in (LIBRARIES[name].requires, "flash_attn_interface"):
        monkeypatch.setitem(sys.modules, package, None)
    assert "NotFoundError" in reason(name)


@pytest.mark.parametrize("name", [name for name in LIBRARIES if name != "flash-attn-4"])
def test_a_library_that_fails_to_import_is_unavailable_with_the_cause(name, install, monkeypatch):
    broken = "raise OSError('undefined symbol: _ZN3c104cuda')"
    package = LIBRARIES[name].requires
    install({package: broken, f"{package}.ops": broken, "flash_attn_interface": broken})
    if "2-triton" in name:
        monkeypatch.setenv("FLASH_ATTENTION_TRITON_AMD_ENABLE", "TRUE")
    assert "undefined symbol" in reason(name)


def test_flash_attention_2_does_not_take_version_4_for_itself(install):
    install({"flash_attn": "", "flash_attn.cute": ""})
    assert "is not FlashAttention 2" in reason("flash-attn-2")


def test_flash_attention_4_does_not_take_the_draft_in_version_2(install, monkeypatch):
    install({"flash_attn": "", "flash_attn.cute.interface": "def flash_attn_func(q, k, v): ..."})
    monkeypatch.setattr("importlib.metadata.version", lambda name: "4.0")
    assert "is not FlashAttention 4" in reason("flash-attn-4")


def test_the_amd_switch_selects_one_back_end_of_flash_attention_2(install, monkeypatch):
    install({"flash_attn": ""})
    assert "is not TRUE" in reason("flash-attn-2-triton")
    monkeypatch.setenv("FLASH_ATTENTION_TRITON_AMD_ENABLE", "TRUE")
    assert "selects the Triton back end" in reason("flash-attn-2")


@pytest.mark.parametrize(("version", "warns"), [("1.0.6", False), ("1.0.6+cu128", False), ("2.2.0", True)])
def test_a_release_on_which_the_adapter_has_not_run_is_noted(version, warns, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    notes = untested_releases(load_object(entries()["sage"].target)().versions())
    assert [note for note in notes if f"sageattention 1.0.6, and this is {version}" in note] == notes
    assert len(notes) == warns


def test_the_table_imports_neither_torch_nor_a_library():
    code = "import sys, attncheck.backends.external.libraries; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", LIBRARIES)
def test_declarations_use_known_words(name):
    backend = load_object(entries()[name].target)
    assert issubclass(backend, Backend)
    assert set(backend.features) <= set(FEATURES)
    assert set(backend.dtypes) <= set(DTYPES)
    assert set(backend.check_limits) <= set(CHECKS)
    Precision.parse(backend.precision)
    for text in (*backend.limits, *backend.lse_limits, *backend.backward_limits):
        Selector(text)


def test_the_manual_names_every_backend_and_agrees_with_the_findings_on_what_is_untested():
    page, findings = ((DOCS / name).read_text(encoding="utf-8") for name in ("backends.md", "findings.md"))
    built_in = [name for name, entry in entries().items() if entry.target.startswith("attncheck.")]
    assert [name for name in built_in if f"`{name}`" not in page] == []
    rows = re.findall(r"^\| (`[^|]*`) \| (untested.*) \|$", page, re.MULTILINE)
    labels = {name: label for names, label in rows for name in re.findall(r"`(.*?)`", names)}
    assert labels == {name: entry.untested for name, entry in entries().items() if entry.untested}
    rows = re.findall(r"^\| (`.*`) \| [^|]* \| ([\d,]+) \| [\d,]+ \|", findings, re.MULTILINE)
    cases = {name: count for names, count in rows for name in re.findall(r"`(.*?)`", names)}
    for name in LIBRARIES:
        assert (cases[name] == "0") == ("never run" in labels.get(name, "")), name
    for names in re.findall(r"--backend (\S+)", page):
        assert BackendSpec.parse(names).built_in


def test_rows_are_merged_by_a_view_or_not_at_all():
    x = torch.zeros(2, 3, 4, 8)
    assert translate.merge_rows(x).data_ptr() == x.data_ptr()
    with pytest.raises(Unsupported, match="one run of tokens"):
        translate.merge_rows(x[:, :2])


@pytest.mark.parametrize("storage", ["dense", "padded", "gappy", "paged"])
def test_flashinfer_page_lists_name_each_sequences_keys(storage):
    case = Case(batch=4, q_len=1, kv_len=48, dim=8, storage=storage, lengths="empty")
    problem = build_problem(case)
    call = store(problem, case)
    pool = flashinfer._as_pages(call.k, call)
    offsets, pages, last = flashinfer._page_lists(call, pool.shape[1])
    for b, (_, keys) in enumerate(problem.lengths):
        own = pages[offsets[b] : offsets[b + 1]]
        assert max(len(own) - 1, 0) * pool.shape[1] + last[b] == keys
        assert torch.equal(pool[own].flatten(0, 1)[:keys], problem.k[b, :keys])
