"""The reusable buffers through which a group and an inference replica pass observations and actions.

A replica in the group's own process reads and writes the buffers in place. Only the inference service needs
messages: a `Request` carries an exchange's inputs there, and a `Reply` brings its outputs back.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast_proto.messages import EnvChange, Reply, Request
from rollcast_proto.schema import STATE, PolicyOutputs
from rollcast_proto.spaces import Array

Key = tuple[int, int]
"""A group, and the first of its rows that step together."""


class Exchange:
    """The buffers for some rows of one group. The inputs must not change while an answer is pending."""

    change: EnvChange | None = None
    """The version's env attributes, which come with the answer for a horizon's first step."""
    errors: Array | None = None
    """How far the compiled pass was from torch's, if they were compared."""
    asked = 0.0
    """The time of the request, by `time.perf_counter`."""
    peer = b""
    """In the inference service, the server that asked."""
    actions_on_gpu: Any = None
    """In place of the outputs' actions, if the observations are tensors on a GPU."""

    def __init__(self, first: Request, outputs: list[Array]) -> None:
        """The `first` request's arrays become the inputs. `outputs` are laid out by `OutputTables`."""
        self.first = first
        self.group = first.group
        self.key: Key = first.group, first.row
        self.rows = slice(first.row, first.row + len(first.observations[0]))
        self.row_bits = (1 << self.rows.stop) - (1 << self.rows.start)
        self.lease = first.lease
        self.step = first.step
        self.version = first.version
        self.inputs = [array for array in (first.masks, first.state) if array is not None]
        self.inputs += first.observations
        self.outputs = outputs

    def request(self) -> Request:
        return self.first.model_copy(update={"step": self.step, "version": self.version})

    def reply(self) -> Reply:
        return Reply(
            incarnation=self.first.incarnation,
            group=self.group,
            row=self.rows.start,
            lease=self.lease,
            step=self.step,
            outputs=self.outputs,
            change=self.change,
            errors=self.errors,
        )

    def take(self, reply: Reply) -> None:
        for table, given in zip(self.outputs, reply.outputs, strict=True):
            table[...] = given
        self.change = reply.change
        self.errors = reply.errors


class OutputTables:
    """A policy's outputs as one table [..., width] for each dtype, since every further array costs time.

    The first table is the float32 one. The actions are its first columns, and any hidden state its last.
    """

    def __init__(self, outputs: PolicyOutputs, with_state: bool = True) -> None:
        columns = {"actions": outputs.columns["actions"]} | outputs.columns
        forms = {name: (column.dtype, column.shape) for name, column in columns.items()}
        if outputs.state_size and with_state:
            forms[STATE] = "float32", (outputs.state_size,)
        self.widths = dict.fromkeys([dtype for dtype, _ in forms.values()], 0)
        self.places: dict[str, tuple[int, int | slice]] = {}
        """For each output, the number of its table and its columns there."""
        self._shapes = {name: shape for name, (_, shape) in forms.items() if len(shape) > 1}
        for name, (dtype, shape) in forms.items():
            first = self.widths[dtype]
            self.widths[dtype] = end = first + math.prod(shape)
            self.places[name] = list(self.widths).index(dtype), slice(first, end) if shape else first

    def zeros(self, *rows: int) -> list[Array]:
        return [np.zeros((*rows, width), dtype) for dtype, width in self.widths.items()]

    def read(self, tables: Sequence[Array]) -> dict[str, Array]:
        """Views of the columns, by name."""
        columns = {name: tables[table][..., index] for name, (table, index) in self.places.items()}
        for name, shape in self._shapes.items():
            columns[name] = columns[name].reshape(*tables[0].shape[:-1], *shape)
        return columns
