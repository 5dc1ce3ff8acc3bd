"""Servers on loopback, each ended by its own id."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from helpers import environment

from trl_ext.cli import main


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, is_ready=lambda url: True, **variables):
    """Yield the URL of a server whose command, or environment, has {port} in it."""
    port = free_port()
    variables = {name: value.format(port=port) for name, value in variables.items()}
    arguments, log = [str(word).format(port=port) for word in command], Path(f"server-{port}.log")
    with (
        log.open("w") as output,
        subprocess.Popen(arguments, env=environment(**variables), stdout=output, stderr=output) as server,
    ):
        try:
            deadline, url = time.monotonic() + 120, f"http://127.0.0.1:{port}"
            while not (_listens(port) and is_ready(url)):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def transformers_serve():
    """It loads the folder that a request names as its model."""
    program = Path(sys.executable).with_name("transformers")
    return serving([program, "serve", "--host", "127.0.0.1", "--port", "{port}", "--device", "cpu"], HF_HUB_OFFLINE="1")


def compared(capsys, run, url, *flags):
    capsys.readouterr()
    status = main(["evaluate", str(run), "--json", "--server", url, *map(str, flags)])
    out, err = capsys.readouterr()
    assert out, err
    found = json.loads(out)
    assert status == (not found["server"]["passes"])
    return found["server"] | {"local": found}


@contextmanager
def answering(reply, with_body=False):
    """`reply` gives a request's status and body."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append((self.path, self.headers.get("Authorization")))
            status, body = reply(self.path, json.loads(sent or "{}")) if with_body else reply(self.path)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
