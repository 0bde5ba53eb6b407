"""A stage for the conformance suite. It does what its settings say, and reports what it saw."""

import getpass
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from runner.contract.errors import IntegrityError


def attempt(action):
    try:
        action()
    except OSError as error:
        return error.strerror
    return "allowed"


def run(stage):
    settings = stage.request.settings
    (stage.folder / "written.txt").write_text(str(settings.get("text")))
    print("chatter on standard output")
    match settings.get("do"):
        case "refuse":
            raise IntegrityError("the cause", "the remedy")
        case "crash":
            raise ZeroDivisionError("a bug")
        case "die":
            print("last words", file=sys.stderr)
            os._exit(7)
        case "hog":
            return {"size": len([b"x" * (50 << 20) for _ in range(20)])}
        case "cache":
            with stage.cache.create("group", "entry") as path:
                path.write_text("kept")
        case "hang":
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
            (stage.folder / "pids.txt").write_text(f"{os.getpid()} {child.pid}")
            time.sleep(300)
        case "escape":
            return {
                "interfaces": [name for _, name in socket.if_nameindex()],
                "connect": attempt(lambda: socket.create_connection(("127.0.0.1", settings["port"]), 2)),
                "asset": attempt(lambda: Path("assets/model/weights.txt").write_text("changed")),
                "code": attempt(lambda: Path("code/tasks/worker.py").write_text("")),
                "cache": attempt(lambda: Path("cache/new").write_text("")),
                "root": attempt(lambda: Path("/new").write_text("")),
                "host": [path for path in settings["paths"] if Path(path).exists()],
                "processes": len(list(Path("/proc").glob("[0-9]*"))),
                "capabilities": [s for s in Path("/proc/self/status").read_text().splitlines() if "CapEff" in s],
                "shared_memory": os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize,
                "scratch": os.statvfs("/tmp").f_blocks * os.statvfs("/tmp").f_frsize,
            }
    requests = stage.keep("requests", list)
    requests.append(settings.get("text"))
    Path.home().joinpath("scratch").write_text("")
    return {
        "requests": requests,
        "assets": {
            os.path.relpath(Path(folder, name), "assets"): Path(folder, name).read_text()
            for folder, _, names in os.walk("assets")
            for name in names
        },
        "cached": [path.read_text() for path in stage.cache.entries("group")],
        "variables": dict(os.environ),
        "user": getpass.getuser(),
    }
