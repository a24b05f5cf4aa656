"""`/healthz`, `/readyz` and `/metrics`, served from a thread so that they answer during slow work."""

import json
import socketserver
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

import structlog
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from rollcast_proto.secrets import scrubbed
from rollcast_runtime import system
from rollcast_runtime.address import Address, cannot_listen
from rollcast_runtime.ports import HTTP, listen

log = structlog.get_logger()

TIMED_EVERY = 7
"""Latency histograms sample one step in this many, since a sample costs a tenth of a fast step."""
LATENCY_BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

_FIRST_REMINDER_SECONDS = 5.0
_REMINDER_SECONDS = 30.0


class Health:
    """Whether the service can work, and if not, what it is waiting for."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.waiting_for: str | None = "start-up"
        self.status: Callable[[], dict[str, Any]] | None = None
        self._since = time.monotonic()
        self._reminded: float | None = None
        ready = Gauge("rollcast_ready", "1 if the service can work.", registry=registry)
        ready.set_function(lambda: self.waiting_for is None)

    def wait_for(self, what: str | None) -> None:
        """Set what the service is waiting for, or None once it can work."""
        if what != self.waiting_for:
            if what is None and self._reminded is not None:
                log.info("working again", waited=f"{time.monotonic() - self._since:.0f}s")
            self.waiting_for = what
            self._since = time.monotonic()
            self._reminded = None

    def remind(self, after: float = _FIRST_REMINDER_SECONDS) -> None:
        """Log a wait that has lasted `after` seconds, and again now and then."""
        now = time.monotonic()
        due = self._since + after if self._reminded is None else self._reminded + _REMINDER_SECONDS
        if self.waiting_for is not None and now >= due:
            self._reminded = now
            # A few seconds of waiting are part of any start.
            usual = after >= _FIRST_REMINDER_SECONDS and now - self._since < _REMINDER_SECONDS
            (log.info if usual else log.warning)(
                f"waiting for {self.waiting_for}", waited=f"{now - self._since:.0f}s"
            )


class HttpServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = system.REUSES_ADDRESSES
    daemon_threads = True

    def __init__(self, address: Address, health: Health, registry: CollectorRegistry) -> None:
        self.address_family = address.family
        self.health = health
        self.registry = registry
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise cannot_listen(address, "--http", error.strerror) from None
        self.address = Address(address.host, self.server_address[1])
        threading.Thread(target=self.serve_forever, args=(0.1,), name="http", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("an HTTP request failed", exc_info=True)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


def serve_http(address: Address, health: Health, registry: CollectorRegistry) -> HttpServer:
    server = listen(HTTP, address, lambda own: HttpServer(own, health, registry))
    log.info("serving health and metrics", http=str(server.address))
    return server


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 10

    def do_GET(self) -> None:
        status, kind, body = self._route(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _route(self, path: str) -> tuple[int, str, bytes]:
        health, text = self.server.health, "text/plain; charset=utf-8"
        if path == "/healthz":
            return 200, text, b"ok\n"
        if path == "/readyz":
            if missing := health.waiting_for:
                return 503, text, scrubbed(f"waiting for {missing}\n").encode()
            return 200, text, b"ready\n"
        if path == "/metrics":
            return 200, CONTENT_TYPE_LATEST, generate_latest(self.server.registry)
        if path == "/status" and health.status is not None:
            return 200, "application/json", json.dumps(scrubbed(health.status())).encode()
        return 404, text, b"not found\n"

    def log_message(self, format: str, *args: Any) -> None:
        pass
