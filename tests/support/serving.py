"""Real servers for tests, and a client of them."""

import http.client
import json

import numpy as np

from benchmarks import runs
from tests.support.cluster import get


class Client:
    def __init__(self, address, **headers):
        self.address, self.headers = address, headers
        self._connection = http.client.HTTPConnection(*address, timeout=60)

    def post(self, path, raw=None, **fields):
        """The status and the answer."""
        body = json.dumps(fields, default=lambda own: np.asarray(own).tolist()) if raw is None else raw
        self._connection.request("POST", path, body, self.headers)
        response = self._connection.getresponse()
        return response.status, json.loads(response.read())

    def ok(self, path, **fields):
        status, answer = self.post(path, **fields)
        assert status == 200, answer
        return answer


def serve(cluster, policy, *flags, address=None):
    """The server's process, and a client, once it is ready."""
    address = address or cluster.port()
    process = cluster.start("serve", policy, "--http", address, *flags)
    runs.wait_for(lambda: process.poll() is not None or get(address, "/readyz")[0] == 200, "the server")
    assert process.poll() is None
    return process, Client(address)
