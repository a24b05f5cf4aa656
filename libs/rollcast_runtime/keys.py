"""The key file that lets services talk across hosts. Whoever holds it is trusted."""

import contextlib
import json
import os
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from rollcast_proto.errors import UsageError


@dataclass(frozen=True)
class Key:
    """Two CURVE key pairs: one for every socket that listens, and one for every socket that connects."""

    server_public: bytes
    server_secret: bytes = field(repr=False)
    client_public: bytes
    client_secret: bytes = field(repr=False)

    @classmethod
    def new(cls) -> "Key":
        return cls(*zmq.curve_keypair(), *zmq.curve_keypair())

    @classmethod
    def read(cls, path: Path) -> "Key":
        try:
            key = cls(**{name: text.encode() for name, text in json.loads(path.read_bytes()).items()})
            publics = zmq.curve_public(key.server_secret), zmq.curve_public(key.client_secret)
            if publics != (key.server_public, key.client_public):
                raise ValueError
        except OSError as error:
            raise UsageError(
                f"cannot read the key {path}: {error.strerror}. Make one with `rollcast keygen {path}`, "
                "and copy that file to every host."
            ) from None
        except (ValueError, TypeError, AttributeError, zmq.ZMQError):
            raise UsageError(
                f"{path} is not a complete Rollcast key; a public key alone is not enough. "
                "Copy the learner's key file as `rollcast keygen` wrote it."
            ) from None
        return key

    def lock(self, listener: "zmq.Socket[bytes]", encrypts: bool) -> None:
        """Require authentication on a listening socket. The context's `guard` checks each peer."""
        if encrypts:
            listener.curve_secretkey, listener.curve_publickey = self.server_secret, self.server_public
            listener.curve_server = True
        else:
            listener.plain_server = True

    def present(self, client: "zmq.Socket[bytes]", encrypts: bool) -> None:
        """Give a connecting socket the credentials to authenticate with."""
        if encrypts:
            client.curve_serverkey = self.server_public
            client.curve_secretkey, client.curve_publickey = self.client_secret, self.client_public
        else:
            client.plain_username, client.plain_password = self.client_public, self.client_secret

    def guard(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        """Admit only clients that have this key's client secret, until the context ends.

        This answers libzmq's ZAP requests, because pyzmq's own authenticator needs Tornado on Windows.
        """
        asked: zmq.Socket[bytes] = zmq.Socket(context, zmq.REP)  # not the context's to close
        asked.linger = 0
        asked.bind("inproc://zeromq.zap.01")
        admitted = (
            [b"CURVE", z85.decode(self.client_public)],
            [b"PLAIN", self.client_public, self.client_secret],
        )

        def answer() -> None:
            with asked, contextlib.suppress(zmq.ContextTerminated):
                while True:
                    request = asked.recv_multipart()
                    status = b"200" if request[5:] in admitted else b"400"
                    asked.send_multipart([*request[:2], status, b"", b"", b""])

        threading.Thread(target=answer, name="keys", daemon=True).start()


def generate_key(path: Path) -> None:
    """Write a new key that only its owner can read. An existing file is never replaced."""
    key = Key.new()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # On Windows, a file inherits the permissions of the folder in which it is created.
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, "key")
            draft.touch(0o600)
            texts = {name: value.decode() for name, value in vars(key).items()}
            draft.write_text(json.dumps(texts, indent=2), encoding="utf-8")
            os.link(draft, path)
    except FileExistsError:
        raise UsageError(f"{path} exists. Remove it first, or choose another name.") from None
    except OSError as error:
        raise UsageError(f"cannot write the key {path}: {error.strerror}.") from None
