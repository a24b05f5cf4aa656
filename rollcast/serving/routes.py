"""The server's HTTP layer: authentication, size limits and routing."""

import asyncio
import hmac
import re
import time
from typing import Any

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from rollcast.serving import open_inference
from rollcast.serving.decider import MOST_WAITING, Decider
from rollcast.serving.metrics import Metrics
from rollcast.serving.openapi import describe
from rollcast.serving.requests import Refusal
from rollcast_proto.secrets import scrubbed
from rollcast_runtime.health import TIMED_EVERY

MOST_BODY_BYTES = 1 << 24
MOST_UNFINISHED_BYTES = 1 << 28
"""The limit on the total size of the bodies that are still arriving."""
BODY_SECONDS = 30.0
_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/infer|/ready|/config|)")
_PROBES = "/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"
_JSON = {"Content-Type": "application/json"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "POST"}}


def _json(value: Any, status: int = 200) -> web.Response:
    body = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, status=status, headers=_JSON)


class Routes:
    def __init__(
        self, decider: Decider, token: str | None, metrics: Metrics, registry: CollectorRegistry
    ) -> None:
        self._decider, self._metrics, self._registry = decider, metrics, registry
        self._token = token and f"Bearer {token}".encode()
        self._posts = {"/act": decider.act, "/reward": decider.reward}
        self._unfinished_bytes = 0
        self.count = self.open = 0
        """The requests so far, and those that have no answer yet."""
        self.is_draining = False

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        began, self.count, self.open = time.perf_counter(), self.count + 1, self.open + 1
        timed = not self.count % TIMED_EVERY
        try:
            path = request.path
            if path in _PROBES:
                return self._probe(path)
            self._admit(request)
            if (post := self._posts.get(path)) and request.method == "POST":
                response = web.Response(body=await post(await self._body(request)), headers=_JSON)
            else:
                response = await self._other(request, path)
        except Refusal as refusal:
            self._metrics.refusals.labels(refusal.status).inc()
            response = _json({"error": scrubbed(str(refusal)), "field": refusal.field}, refusal.status)
            response.headers.update(_ERROR_HEADERS.get(refusal.status, {}))
        finally:
            self.open -= 1
        if timed:
            self._metrics.seconds.observe(time.perf_counter() - began)
        if self.is_draining:
            response.force_close()
        return response

    def _admit(self, request: web.BaseRequest) -> None:
        if self._token:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given.replace(b"bearer ", b"Bearer ", 1), self._token):
                raise Refusal(401, "Authorization", "must be `Bearer` and the server's token.")
        elif "Origin" in request.headers:  # or any web page could send rewards to a server on loopback
            raise Refusal(403, "Origin", "is set, and browsers are refused unless the server has --token.")
        if self.open > 2 * MOST_WAITING:
            raise Refusal(429, None, "too many requests are open. Try again soon.")

    async def _body(self, request: web.BaseRequest) -> bytes:
        too_large = (request.content_length or 0) > MOST_BODY_BYTES
        chunks, size = [], 0
        try:
            if request.content.is_eof() and not too_large and "Content-Encoding" not in request.headers:
                return request.content.read_nowait()  # which saves a timer
            if request.headers.get("Expect", "").lower() == "100-continue" and not too_large:
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0
            async with asyncio.timeout(BODY_SECONDS):
                while not too_large and (chunk := await request.content.read(1 << 16)):
                    chunks.append(chunk)
                    size, self._unfinished_bytes = size + len(chunk), self._unfinished_bytes + len(chunk)
                    too_large = size > MOST_BODY_BYTES
                    if self._unfinished_bytes > MOST_UNFINISHED_BYTES:
                        raise Refusal(429, None, "too many large requests are arriving. Try again soon.")
        except TimeoutError:
            raise Refusal(408, "body", f"did not arrive within {BODY_SECONDS:g} s.") from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise Refusal(400, "body", "was cut short, or cannot be decoded.") from None
        finally:
            self._unfinished_bytes -= size
        if too_large:
            raise Refusal(413, "body", f"is larger than {MOST_BODY_BYTES >> 20} MiB.")
        return b"".join(chunks)

    def _probe(self, path: str) -> web.Response:
        if path == "/metrics":
            return web.Response(
                body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
            )
        if "ready" in path and self.is_draining:
            return web.Response(status=503, text="shutting down\n")
        return web.Response(text="ready\n" if "ready" in path else "ok\n")

    async def _other(self, request: web.BaseRequest, path: str) -> web.Response:
        decider, match = self._decider, _MODEL_PATH.fullmatch(path)
        if path in self._posts or (match and match[3] == "/infer" and request.method != "POST"):
            raise Refusal(405, None, f"{path} takes only POST.")
        if path == "/openapi.json":
            return _json(describe(decider.policies, decider.decisions is not None, bool(self._token)))
        if path == "/v2":
            return _json(open_inference.SERVER)
        if match is None:
            raise Refusal(404, None, "there is no such path. /openapi.json describes /act.")
        body = await self._body(request)
        name, version, policies = match[1], decider.policies.version, decider.policies
        served = open_inference.model_named(policies, name)
        if match[2] not in (None, str(version)):
            raise Refusal(404, "version", f"must be {version}, or be left out.")
        if match[3] == "/config":
            return _json(open_inference.configuration(served, name))
        if match[3] != "/infer":
            return _json(open_inference.metadata(served, name, version))
        length = request.headers.get(open_inference.HEADER_LENGTH)
        head, tail = open_inference.infer(served, name, version, body, length)
        binary = {open_inference.HEADER_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
        return web.Response(body=head + tail, headers=binary if tail else _JSON)
