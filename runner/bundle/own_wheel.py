"""The runner that is running, as a wheel: the same from a checkout and from an installed copy."""

import base64
import hashlib
import io
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from runner.digests import digest_bytes, digest_json
from runner.resources import DATA, PACKAGE

DATA_FOLDERS = ("tasks", "manifests", "images")
WHEEL_FILE = "Wheel-Version: 1.0\nGenerator: runner\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def package_files() -> dict[str, bytes]:
    folders = {"runner": PACKAGE} | {f"runner/_data/{name}": DATA / name for name in DATA_FOLDERS}
    paths = {
        f"{place}/{path.relative_to(folder).as_posix()}": path
        for place, folder in folders.items()
        for path in folder.rglob("*")
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
    }
    return {name: path.read_bytes() for name, path in sorted(paths.items())}


def package_digest() -> str:
    return digest_json({name: digest_bytes(content) for name, content in package_files().items()})


def requirements() -> list[str]:
    """Without those of the extras. A checkout may have moved on since it was installed."""
    if PACKAGE.parent == DATA:
        return list(tomllib.loads((DATA / "pyproject.toml").read_text())["project"]["dependencies"])
    return [text for text in metadata.requires("runner") or [] if "extra" not in str(Requirement(text).marker)]


def versions_in_use() -> list[str]:
    return sorted({f"{found.name}=={found.version}" for found in metadata.distributions()})


def write_wheel(folder: Path) -> Path:
    distribution = metadata.distribution("runner")
    notes = f"runner-{distribution.version}.dist-info"
    files = package_files() | {f"{notes}/WHEEL": WHEEL_FILE.encode()}
    fields = [f"{name}: {distribution.metadata[name]}" for name in ("Name", "Version", "Summary", "Requires-Python")]
    fields = ["Metadata-Version: 2.1", *fields, *(f"Requires-Dist: {text}" for text in requirements())]
    files[f"{notes}/METADATA"] = "".join(f"{field}\n" for field in fields).encode()
    files[f"{notes}/entry_points.txt"] = (distribution.read_text("entry_points.txt") or "").encode()
    record = [f"{name},sha256={_record_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{notes}/RECORD"] = "".join([*record, f"{notes}/RECORD,,\n"]).encode()
    path = folder / f"runner-{distribution.version}-py3-none-any.whl"
    path.write_bytes(zipped(files))
    return path


def zipped(files: dict[str, bytes]) -> bytes:
    """With no times in it, so that the same files give the same bytes."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data)
    return content.getvalue()


def _record_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
