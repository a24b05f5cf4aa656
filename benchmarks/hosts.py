"""Hosts for tests and benchmarks: network namespaces on a bridge that leads nowhere else. Needs root."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import runs


def _ip(*words: object) -> str:
    return subprocess.run(["ip", *map(str, words)], check=True, capture_output=True, text=True).stdout


def why_no_hosts() -> str | None:
    if not shutil.which("ip"):
        return "making network namespaces needs iproute2"
    try:
        _ip("netns", "add", name := f"rc{uuid.uuid4().hex[:6]}")
        _ip("netns", "delete", name)
    except subprocess.CalledProcessError as error:
        return f"cannot make network namespaces: {error.stderr.strip()}"
    return None


class Hosts(contextlib.ExitStack):
    """Hosts find each other by name, through an /etc/hosts of their own."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._prefix = folder, f"rc{uuid.uuid4().hex[:6]}-"
        self.addresses: dict[str, str] = {}
        self._count = 0
        self._namespace("switch")
        self._bridge("lan")

    def add(self, name: str, delay_ms: float = 0) -> None:
        """`delay_ms` is for each way."""
        self._namespace(name)
        self._switch("add", name, "type", "veth", "peer", "name", "eth0", "netns", self._prefix + name)
        self._switch("set", name, "master", self._delayed(delay_ms) if delay_ms else "lan", "up")
        for device in ("lo", "eth0"):
            _ip("-n", self._prefix + name, "link", "set", device, "up")
        self.readdress(name)

    def readdress(self, name: str) -> None:
        self._count += 1
        self.addresses[name] = f"10.77.0.{self._count}"
        _ip("-n", self._prefix + name, "address", "flush", "dev", "eth0")
        _ip("-n", self._prefix + name, "address", "add", f"{self.addresses[name]}/24", "dev", "eth0")
        _ip("-n", self._prefix + name, "route", "replace", "default", "dev", "eth0")
        lines = ["127.0.0.1 localhost", *(f"{address} {host}" for host, address in self.addresses.items())]
        (self._folder / "hosts").write_text("\n".join(lines) + "\n")

    def connect(self, name: str, connected: bool) -> None:
        """Without its bridge a host's packets vanish, and nobody is told."""
        self._switch("set", name, *(["master", "lan"] if connected else ["nomaster"]))

    def command(self, name: str, words: Sequence[object]) -> list[str]:
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        enter = ["ip", "netns", "exec", self._prefix + name, "sh", "-c", script, self._folder / "hosts"]
        return [str(word) for word in (*enter, *words)]

    def start(self, name: str, words: Sequence[object], **options: Any) -> subprocess.Popen[bytes]:
        with self.log(name).open("ab") as log:
            process = subprocess.Popen(self.command(name, words), stdout=log, stderr=log, **options)
        self.callback(lambda: (process.kill(), process.wait()))
        return process

    def log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def power_off(self, name: str) -> None:
        """Kill all that was started on a host."""
        for pid in self.pids(name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def pids(self, name: str) -> list[int]:
        return [int(pid) for pid in _ip("netns", "pids", self._prefix + name).split()]

    def _namespace(self, name: str) -> None:
        _ip("netns", "add", self._prefix + name)
        self.callback(_ip, "netns", "delete", self._prefix + name)
        self.callback(self.power_off, name)

    def _switch(self, *words: object) -> None:
        _ip("-n", f"{self._prefix}switch", "link", *words)

    def _bridge(self, name: str) -> None:
        self._switch("add", name, "up", "type", "bridge")

    def _delayed(self, delay_ms: float) -> str:
        if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
            raise SystemExit("A delayed link needs Debian's vde-switch and vde-wirefilter. Install them.")
        near, far, bridge = (f"{kind}{self._count}" for kind in ("near", "far", "slow"))
        self._bridge(bridge)
        for tap, master in ((near, bridge), (far, "lan")):
            _ip("-n", f"{self._prefix}switch", "tuntap", "add", tap, "mode", "tap")
            self._switch("set", tap, "master", master, "up")
        hub = self._folder / near
        self.start("switch", ["vde_switch", "--hub", "--tap", near, "--sock", hub], stdin=subprocess.PIPE)
        runs.wait_for((hub / "ctl").exists, "vde_switch")
        self.start(
            "switch", ["wirefilter", "-v", f"{hub}:tap://{far}", "-d", delay_ms], stdin=subprocess.PIPE
        )
        return bridge
