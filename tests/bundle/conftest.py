import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.bundle.by_hand import sha256

LOGIN = "lab:secret-of-the-index"


@pytest.fixture
def private_index():
    """A package index and file server on loopback, which wants a password. Add to its `files`."""
    files, served = {}, {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].strip("/").rpartition("/")[2]
            links = [f'<a href="/{f}#sha256={sha256(files[f])}">{f}</a>' for f in files if f.startswith(f"{name}-")]
            body = served.get(name, files.get(name, "".join(links).encode()))
            is_known = self.headers["Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
            self.send_response(401 if not is_known else 200 if body else 404)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body) * is_known))
            self.end_headers()
            self.wfile.write(body * (is_known and self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://{LOGIN}@127.0.0.1:{server.server_port}"
        yield SimpleNamespace(url=url, files=files, served=served, password=LOGIN.partition(":")[2])
        server.shutdown()


@pytest.fixture(scope="session")
def maker_home(tmp_path_factory):
    """A store in which the runner's own dependencies are fetched once."""
    return tmp_path_factory.mktemp("maker")
