"""Set up the runner that this bundle holds, and install the bundle with it.

This is what `python3 BUNDLE` runs. It needs neither pip nor venv, and tells a Python from 3.8 on which one it needs.
"""

import argparse
import hashlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

# The seal's header, its digest with padding, and the end of the archive.
ENDING_BYTES = 4 * 512


def fail(code: int, cause: str, remedy: str) -> None:
    print(f"Error: {cause}\n{remedy}", file=sys.stderr)
    sys.exit(code)


def checked_digest(bundle: Path, required: "str | None") -> str:
    print(f"Checking {bundle}", file=sys.stderr)
    digest, left = hashlib.sha256(), bundle.stat().st_size - ENDING_BYTES
    with bundle.open("rb") as file:
        for done in range(0, left, 1 << 20):
            digest.update(file.read(min(1 << 20, left - done)))
            if sys.stderr.isatty():
                print(f"{100 * done // left}%", end="\r", file=sys.stderr)
        ending = file.read()
    if ending[512:576] != digest.hexdigest().encode():
        fail(3, f"The bundle {bundle} is damaged.", "Copy it again, or create it again.")
    digest.update(ending)
    if required is not None and required.strip().lower().replace("sha256:", "") != digest.hexdigest():
        fail(3, f"{bundle} is not the bundle that was asked for: its digest is {digest.hexdigest()}.", "Do not use it.")
    return digest.hexdigest()


def unpack_wheels(bundle: Path, folder: Path) -> None:
    with tarfile.open(bundle, "r:") as archive:
        index = json.load(archive.extractfile("index.json"))  # type: ignore[arg-type]
        system = "macos" if sys.platform == "darwin" else sys.platform
        here = f"{system}-{platform.machine()} with Python {sys.version_info[0]}.{sys.version_info[1]}"
        if here != "{platform} with Python {python}".format_map(index["target"]):
            fail(
                2,
                "This bundle is made for {platform} with Python {python}, ".format_map(index["target"])
                + f"not {here}.",
                "Run it with that Python, or create it with another --platform and --python-version.",
            )
        for name in index["runner_wheels"]:
            content = archive.extractfile(f"data/{index['members'].index(index['wheels'][name])}")
            with (folder / Path(name).name).open("wb") as file:
                shutil.copyfileobj(content, file)  # type: ignore[arg-type]


def set_up_runner(wheels: Path, into: Path) -> None:
    with zipfile.ZipFile(next(wheels.glob("uv-*.whl"))) as wheel:
        uv = wheel.extract(next(name for name in wheel.namelist() if name.endswith(".data/scripts/uv")), wheels)
    Path(uv).chmod(0o755)
    alone = [uv, "--quiet", "--offline", "--no-config", "--no-cache"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    install = ["pip", "install", "--no-index", "--no-deps", "--link-mode=copy"]
    for step in (["venv", "--python", sys.executable, into], [*install, "--python", into, *wheels.glob("*.whl")]):
        if subprocess.run([*alone, *map(str, step)], env=variables).returncode:
            fail(4, "The runner could not be set up; uv's message is above.", "Check the disk. Linux needs glibc 2.28.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 BUNDLE", description=__doc__.splitlines()[0])
    parser.add_argument("--sha256", metavar="DIGEST", help="refuse any other bundle")
    parser.add_argument("--into", metavar="FOLDER", type=Path, help="for the runner; default: runner-DIGEST, here")
    parser.add_argument("--backend", choices=["docker", "apptainer", "local"], help="default: the bundle's")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options, bundle = parser.parse_args(), Path(sys.argv[0])
    digest = checked_digest(bundle, options.sha256)
    into = (options.into or Path(f"runner-{digest[:12]}")).absolute()
    stamp, is_new = into / "bundle.sha256", not into.exists()
    if not is_new and not (stamp.exists() and stamp.read_text() == digest):
        fail(2, f"{into} exists, and is not this bundle's runner.", "Remove it, or pass another --into.")
    command = [str(into / "bin" / "runner"), "bundle", "install", str(bundle.absolute()), f"--sha256={digest}"]
    command += [f"--backend={options.backend}"] * bool(options.backend) + ["--json"] * options.json
    code = 1
    try:
        if is_new:
            # Not in /tmp, where a hardened machine runs no programs.
            into.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=into.parent) as wheels:
                unpack_wheels(bundle, Path(wheels))
                set_up_runner(Path(wheels), into)
            stamp.write_text(digest)
        child = subprocess.Popen(command, env={n: v for n, v in os.environ.items() if n != "PYTHONPATH"})
        # It must be left to undo its work. Ctrl-C at a terminal reaches it without us.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        code = child.wait()
    finally:
        if code and is_new:
            shutil.rmtree(into, ignore_errors=True)
    sys.exit(code)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        fail(4, f"{error}.", "Check the path, its permissions and the disk.")
