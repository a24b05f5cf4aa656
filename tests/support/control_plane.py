"""Kubernetes' own etcd, API server and controllers on loopback. They have no node to run pods on."""

import contextlib
import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request

import yaml

from benchmarks import runs
from tests.support.programs import attempt, output, tool


def _free_port():
    with runs.reserved_port() as address:
        return address.port


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._token = secrets.token_hex()
        self._url = None

    def start(self):
        clients, peers = (f"http://127.0.0.1:{_free_port()}" for _ in range(2))
        self._url = f"https://127.0.0.1:{(port := _free_port())}"
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        output(tool("openssl", "genrsa", "-out", self.folder / "accounts.key", 2048))
        self._write_kubeconfig()
        self._run(
            "etcd",
            f"--listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers}",
        )
        self._run(
            "kube-apiserver",
            f"--etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=certs",
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none",
            "--token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=https://test.invalid --service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        runs.wait_for(lambda: not self.attempt("get", "--raw", "/readyz").returncode, "the API", every=1)
        self._run(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false",
            "--controllers=*,-node-lifecycle-controller,-serviceaccount-token-controller",
        )

    def attempt(self, *arguments):
        own = ["--kubeconfig", self.folder / "kubeconfig", "--cache-dir", self.folder / "cache"]
        return attempt(tool("kubectl", *own, *arguments))

    def kubectl(self, *arguments):
        """Pod Security's objections to a template come as warnings, which count as errors here."""
        done = self.attempt("--warnings-as-errors", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def request(self, method, path, body=None):
        """A call to /api/v1, which is far quicker than kubectl. Gives None for what has gone."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        context = ssl.create_default_context(cafile=self.folder / "certs/apiserver.crt")
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        request = urllib.request.Request(f"{self._url}/api/v1/{path}", data, headers, method=method)
        try:
            with urllib.request.build_opener(*handlers).open(request, timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            assert error.code in (404, 409), error.read()
            return None

    def items(self, path):
        return self.request("GET", path)["items"]

    def _write_kubeconfig(self):
        cluster = {"server": self._url, "certificate-authority": "certs/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(yaml.safe_dump(config))

    def _run(self, program, *flags):
        command = tool(program, *" ".join(flags).split())
        with (self.folder / f"{program}.log").open("wb") as log:
            process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        self.callback(lambda: (process.kill(), process.wait()))
