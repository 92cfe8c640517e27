"""Handing traces over HTTP. Only this machine can connect, so reach another through an SSH tunnel."""

import re
import threading
from collections.abc import Callable
from typing import Any

from cotan._core.source import with_user_line
from cotan.profiler._recorder import start_recording, stop_recording
from cotan.profiler._reports import summary_text, trace_file

PERFETTO, PERFETTO_PORT = "https://ui.perfetto.dev", 9001  # the one port that its page may read from
_LONGEST = 600  # seconds of one capture
_Reply = tuple[int, bytes]


def _listen(port: int, reply: Callable[[str], _Reply], origin: str | None = None) -> Any:
    from http.server import BaseHTTPRequestHandler, HTTPServer

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            # A web page can point a name of its own at this machine.
            is_local = self.headers.get("Host", "").partition(":")[0] in ("127.0.0.1", "localhost")
            status, content = reply(self.path) if is_local else (403, b"Ask for localhost.\n")
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            if origin is not None:
                self.send_header("Access-Control-Allow-Origin", origin)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *args: Any, **kwargs: Any) -> None:
            pass

    return HTTPServer(("127.0.0.1", port), Handler)


def offer_to_perfetto(content: bytes) -> None:
    """Print a link to a trace, and wait until it has been read."""
    path, asked = "/perfetto_trace.json.gz", set[str]()

    def reply(wanted: str) -> _Reply:
        asked.add(wanted)
        return (200, content) if wanted == path else (404, b"")

    with _listen(PERFETTO_PORT, reply, PERFETTO) as server:
        print(f"Open URL in browser: {PERFETTO}/#!/?url=http://127.0.0.1:{server.server_port}{path}", flush=True)
        while path not in asked:
            server.handle_request()


class ProfilerServer:
    """Records a trace whenever it is asked for one. `port` is the one that it listens on."""

    def __init__(self, port: int) -> None:
        self._stopping = threading.Event()
        self._server = _listen(port, self._capture)
        self.port: int = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="cotan-profiler", daemon=True).start()

    def _capture(self, path: str) -> _Reply:
        request = re.fullmatch(r"/(trace|summary)(?:\?seconds=(\d+\.?\d*))?", path)
        if request is None or (seconds := float(request[2] or 1)) > _LONGEST:
            return 400, f"Ask for /trace?seconds=N or /summary?seconds=N, with N up to {_LONGEST}.\n".encode()
        try:
            recorder = start_recording()
        except RuntimeError:
            return 409, b"A trace is already being recorded.\n"
        self._stopping.wait(seconds)
        stop_recording(recorder)
        return 200, trace_file(recorder) if request[1] == "trace" else summary_text(recorder).encode()

    def _stop(self) -> None:
        self._stopping.set()
        self._server.shutdown()
        self._server.server_close()


_servers: list[ProfilerServer] = []


def start_server(port: int, requires_backend: bool = True) -> ProfilerServer:
    """Let a running program be profiled: `http://localhost:<port>/trace?seconds=2` gives a trace of the next 2 seconds.

    `/summary` gives the table of kernels instead. Port 0 picks a free one.
    """
    if _servers:
        raise ValueError(with_user_line("Only one profiler server can be active at a time. Call stop_server first."))
    _servers.append(ProfilerServer(port))
    return _servers[0]


def stop_server() -> None:
    """Stop the server that `start_server` started."""
    if not _servers:
        raise ValueError(with_user_line("No active profiler server. Call start_server first."))
    _servers.pop()._stop()
