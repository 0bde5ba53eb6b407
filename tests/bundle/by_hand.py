"""Bundles of format 1 and their parts, written without the product's writer. These must open in every release."""

import hashlib
import io
import json
import os
import tarfile

from runner.bundle.own_wheel import package_digest, zipped
from runner.bundle.target import this_platform, this_python


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def member(name, content=b"", **fields):
    header = tarfile.TarInfo(name)
    for field, value in ({"size": len(content)} | fields).items():
        setattr(header, field, value)
    return header.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % 512)


def bundle(contents=(), *, before_index=b"", **index):
    target = {"platform": this_platform(), "python": this_python()}
    said = {"runner": "0.1.0", "runner_digest": package_digest(), "target": target, "backend": "local"}
    said |= {"members": list(map(sha256, contents))} | index
    body = member("format", b"runner bundle 1\n")
    body += b"".join(member(f"data/{number}", content) for number, content in enumerate(contents)) + before_index
    body += member("index.json", json.dumps(said).encode()) + member("bootstrap.zip", b"")
    return body + member("seal", sha256(body).encode()) + bytes(1024)


def layer(*members):
    return b"".join(members) + bytes(1024)


def link(name, target, kind=tarfile.SYMTYPE):
    return member(name, type=kind, linkname=target)


def image(name, *layers, diff_ids=None):
    """Its entry in an index, and its parts."""
    root = {"type": "layers", "diff_ids": diff_ids or [f"sha256:{sha256(part)}" for part in layers]}
    settings = {"Labels": {"runner.layer": "model"}}
    config = json.dumps({"architecture": "amd64", "os": "linux", "config": settings, "rootfs": root}).encode()
    entry = {"name": name, "identity": name, "config": sha256(config), "layers": list(map(sha256, layers))}
    return entry, [config, *layers]


def wheel(name, tag="py3-none-any"):
    """Its file name and bytes. Its module says which wheel it is."""
    notes = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": f"TAG = {tag!r}",
        f"{notes}/METADATA": f"Metadata-Version: 2.4\nName: {name}\nVersion: 1.0\nLicense-Expression: Zlib\n",
        f"{notes}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{notes}/RECORD": "",
    }
    return f"{name}-1.0-{tag}.whl", zipped({path: text.encode() for path, text in files.items()})


def source_archive(name, tag="py3-none-any"):
    """One that builds into `wheel(name, tag)` with no other tool."""
    file, content = wheel(name, tag)
    files = {
        "PKG-INFO": f"Metadata-Version: 2.4\nName: {name}\nVersion: 1.0\n",
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": "def build_wheel(folder, *_, **__):\n"
        f"    open(folder + '/{file}', 'wb').write({content!r})\n    return '{file}'\n",
    }
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            (header := tarfile.TarInfo(f"{name}-1.0/{path}")).size = len(text)
            archive.addfile(header, io.BytesIO(text.encode()))
    return f"{name}-1.0.tar.gz", packed.getvalue()


def contents_of(store):
    """Every entry of a store with its bytes, but for bookkeeping and the empty folders of areas."""
    paths = [os.path.join(parent, name) for parent, folders, files in os.walk(store) for name in (*folders, *files)]  # noqa: PTH118
    found = {os.path.relpath(path, store): store / path for path in paths}
    return {
        name: path.read_bytes() if path.is_file() else None
        for name, path in found.items()
        if not name.startswith(("locks", "digests")) and ("/" in name or path.is_file())
    }
