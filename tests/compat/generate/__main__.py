"""Usage: python -m tests.compat.generate RELEASE_DIRECTORY NAME...

Each NAME is a module of this package. Its `generate_fixture()` runs in an empty working directory and returns the
expected values. They become NAME.json, and the files that it leaves become NAME.tar.xz.
"""

import json
import sys
import tarfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.compat.manifest import append_to_manifest


def remove_owner(member):
    """Keep the account name and the modification times out of the archive."""
    member.uid = 0
    member.gid = 0
    member.mtime = 0
    member.uname = ""
    member.gname = ""
    return member


def write_archive(directory, archive_path):
    for path in directory.rglob("*"):
        if path.name.endswith(("-wal", "-shm")):
            raise SystemExit(f"{path} exists: close every SQLite connection in generate_fixture().")
        if path.is_file() and str(directory).encode() in path.read_bytes():
            raise SystemExit(f"{path} contains an absolute path, so the fixture is not relocatable.")
    with tarfile.open(archive_path, "x:xz") as archive:
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name, filter=remove_owner)


def write_fixture(release_directory, name):
    expected_path = release_directory / f"{name}.json"
    if expected_path.exists():
        raise SystemExit(f"{expected_path} exists. Fixtures are append-only: use another name.")
    with TemporaryDirectory() as temp_directory, chdir(temp_directory):
        expected = import_module(f".{name}", __package__).generate_fixture()
        if any(Path().iterdir()):
            write_archive(Path.cwd(), release_directory / f"{name}.tar.xz")
    expected_path.write_text(format_json(expected) + "\n")
    append_to_manifest(release_directory, sorted(release_directory.glob(f"{name}.*")))


def format_json(value, indent=""):
    """Write a value on one line if it fits or holds only scalars, so that a case or a tensor takes few lines."""
    text = json.dumps(value, allow_nan=False)
    children = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    if len(text) <= 200 or not any(isinstance(child, dict | list) for child in children):
        return text
    prefixes = [f"{json.dumps(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    lines = [
        f"{indent} {prefix}{format_json(child, indent + ' ')}" for prefix, child in zip(prefixes, children, strict=True)
    ]
    return text[0] + "\n" + ",\n".join(lines) + f"\n{indent}{text[-1]}"


if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    output_directory = Path(sys.argv[1]).absolute()
    output_directory.mkdir(exist_ok=True)
    for fixture_name in sys.argv[2:]:
        write_fixture(output_directory, fixture_name)
