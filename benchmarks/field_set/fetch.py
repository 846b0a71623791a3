"""Fetch other people's attention functions from PyPI: python benchmarks/field_set/fetch.py DIR [--downloads DIR].

The files that table.toml lists are unpacked into DIR unmodified, and the stubs are copied beside them. With DIR on
PYTHONPATH, each backend text in the table can be given to `attncheck run --backend`. They need torch, Triton, einops,
msgspec and pytest. DIR takes the names of the real libraries, so keep it off the path of any other work.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
# Only Python and JSON files are taken, so every machine asks for the same wheels.
WHEEL = [
    "--only-binary=:all:",
    "--python-version=3.12",
    "--platform=manylinux_2_28_x86_64",
    "--platform=manylinux_2_34_x86_64",
]
# pip runs an sdist's setup.py for its metadata, and flash-attn's imports torch.
SDIST = ["--no-binary=:all:", "--no-build-isolation"]


def download(release, folder):
    """Returns the path of the release's wheel or sdist, which pip downloads unless the folder already has it."""
    options = SDIST if release.get("sdist") else WHEEL
    command = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", *options, "-d", folder, release["pin"]]
    if subprocess.run(command, env=os.environ | release.get("environment", {})).returncode:
        sys.exit(f"pip could not download {release['pin']}")
    (archive,) = folder.iterdir()
    return archive


def extract(release, archive, site):
    """Copies the release's listed files from its archive into the site."""
    with tempfile.TemporaryDirectory() as scratch:
        if release.get("sdist"):
            shutil.unpack_archive(archive, scratch, filter="data")
            (root,) = Path(scratch).iterdir()
        else:
            shutil.unpack_archive(archive, scratch, "zip")
            root = Path(scratch)
        for pattern in release["files"]:
            files = list(root.glob(pattern))
            if not files:
                sys.exit(f"{release['pin']} has no {pattern}")
            for file in files:
                target = site / file.relative_to(root)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)


def add_stubs(site):
    """Installs each stub as the `__init__.py` of the package that it is named after, and leaves the rest empty."""
    for stub in (HERE / "stubs").glob("*.py"):
        package = site.joinpath(*stub.stem.split("."))
        package.mkdir(exist_ok=True)
        shutil.copyfile(stub, package / "__init__.py")
    for folder in list(site.rglob("*/")):
        (folder / "__init__.py").touch()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("site", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--downloads", type=Path, metavar="DIR", help="keep the archives (320 MB) here for reuse")
    arguments = parser.parse_args()
    site = arguments.site
    if site.exists() and (site.is_file() or any(site.iterdir())):
        parser.error(f"{site} exists and is not an empty folder")

    table = tomllib.loads((HERE / "table.toml").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        for release in table["release"]:
            print(release["pin"], flush=True)
            extract(release, download(release, (arguments.downloads or Path(scratch)) / release["pin"]), site)
    add_stubs(site)
    size = sum(file.stat().st_size for file in site.rglob("*") if file.is_file())
    print(
        f"{len(table['field'])} field and {len(table['serving'])} serving functions, {size / 2**20:.2f} MiB, in {site}"
    )


if __name__ == "__main__":
    main()
