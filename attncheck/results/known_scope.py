"""Decides which backends, devices and releases a known-fault entry applies to."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from packaging.specifiers import Specifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from attncheck.results.known_file import KnownFault
from attncheck.results.model import BackendInfo, Environment


@dataclass(frozen=True)
class Scope:
    """How an entry applies to one backend."""

    reason: str  # the entry's own, with a note if the release is newer
    is_newer_release: bool = False  # than those that the entry lists


def scope_of(fault: KnownFault, info: BackendInfo, environment: Environment) -> Scope | None:
    """Returns how the entry applies to the backend, or None if it does not.

    An entry with a symptom also applies to releases newer than those that it lists.
    """
    names = (info.name, info.spec)
    if fault.backends and not any(p == name or fnmatchcase(name, p) for p in fault.backends for name in names):
        return None
    if fault.devices and not any(_is_device(device, environment) for device in fault.devices):
        return None
    installed = {str(canonicalize_name(name)): text for name, text in (environment.versions | info.versions).items()}
    if not fault.versions.keys() <= installed.keys():
        return None
    unlisted = [name for name, wanted in fault.versions.items() if not _satisfies(installed[name], wanted)]
    if not unlisted:
        return Scope(fault.reason)
    if fault.symptom and all(_is_newer(installed[name], fault.versions[name]) for name in unlisted):
        releases = ", ".join(f"{name} {installed[name]}" for name in unlisted)
        return Scope(f"{fault.reason} (listed for a release before {releases})", is_newer_release=True)
    return None


def device_kind(environment: Environment) -> str:
    """Returns "cpu", "cuda" or "rocm". torch calls an AMD GPU "cuda" too."""
    kind = environment.device.partition(":")[0].lower()
    return "rocm" if kind == "cuda" and "hip" in environment.versions else kind


def _is_device(device: str, environment: Environment) -> bool:
    if device in ("cpu", "cuda", "rocm"):
        return device == device_kind(environment)
    return device in environment.hardware.lower()


def _satisfies(text: str, wanted: SpecifierSet) -> bool:
    """Whether a version is in a range.

    A build such as 2.13.0.dev20260101+cu130 counts as 2.13.0, unless the range itself names such a build.
    """
    if str(wanted) == f"==={text}":
        return True
    if re.search("[a-z]", str(wanted)):
        try:
            return wanted.contains(Version(text), prereleases=True)
        except InvalidVersion:
            pass
    release = re.search(r"\d+(\.\d+)*", text)
    return release is not None and wanted.contains(release[0])


def _is_newer(text: str, wanted: SpecifierSet) -> bool:
    """Whether a release that is outside a range would be inside it if the range had no upper end."""
    return _satisfies(text, SpecifierSet(",".join(_lower_bound(Specifier(str(each))) for each in wanted)))


def _lower_bound(specifier: Specifier) -> str:
    if specifier.operator in ("<", "<=") or not specifier.version[0].isdigit():  # as in ===unknown
        return ""
    if specifier.operator in ("==", "~="):
        return ">=" + specifier.version.removesuffix(".*").partition("+")[0]
    return str(specifier)
