"""Where an env server gets its actions: from the replicas of the inference service, or from its own."""

from collections.abc import Callable
from typing import Protocol

from prometheus_client import CollectorRegistry

from rollcast_proto.messages import Reply, Request, Start, Weights


class Inference(Protocol):
    def ask(self, request: Request) -> None:
        """Each group has one open request at most. Its arrays stay as they are until it is answered."""

    def cancel(self, group: int) -> None: ...

    def replies(self) -> list[Reply]:
        """The answers that can be had without waiting."""


class OwnInference(Inference, Protocol):
    """A replica inside the server's process.

    The command line supplies it, so that this package needs no torch.
    """

    def begin(self, start: Start) -> str:
        """Forget any earlier run, get ready for this one, and give the answer to the replicas' probe."""

    def load(self, weights: Weights) -> None: ...


OwnInferenceMaker = Callable[[CollectorRegistry], OwnInference]
