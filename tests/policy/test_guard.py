"""What the guard of a recording sees, and what it knows that it cannot see."""

import array
import dataclasses
import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rollcast
from benchmarks import runs
from rollcast_policy.compiler.guard import Guard, Trace
from tests.support.tasks import TASKS


@dataclasses.dataclass(slots=True)
class Slotted:
    c: float = 0.0


class Base:
    c = 0.0


class Heir(Base):
    pass


class Holder(dict):
    pass


def with_closure():
    c = 0.0

    class Reads:
        @property
        def value(self):
            return c

        def change(self):
            nonlocal c
            c = 1.0

    return Reads()


def set_first(values):
    values[0] = 1


def set_c(owner):
    owner.c = 1.0


def holder():
    (own := Holder()).c = 0.0
    return own


WATCHED = {
    "slots": (Slotted, lambda x: x.c, set_c),
    "large array": (lambda: np.zeros(5000), lambda x: x[0], set_first),
    "array module": (lambda: array.array("d", [0]), lambda x: x[0], set_first),
    "set": (set, len, lambda x: x.add(1)),
    "late attribute": (SimpleNamespace, lambda x: getattr(x, "c", 0.0), set_c),
    "built name": (lambda: SimpleNamespace(c=0.0), lambda x: getattr(x, "C".lower()), set_c),
    "inherited": (lambda: Heir, lambda x: x.c, lambda _: setattr(Base, "c", Base.c + 1)),
    "closure": (with_closure, lambda x: x.value, lambda x: x.change()),
    "dict's attribute": (holder, lambda x: x.c, set_c),
    "bound method": (lambda: {}.get, lambda x: x("c"), lambda x: x.__self__.update(c=1)),
    "hook": (torch.nn.Identity, lambda x: x(0), lambda x: x.register_forward_hook(lambda *_: 1)),
}
UNWATCHED = {
    "huge array": (lambda: np.zeros(1_000_000), lambda x: x[0]),
    "long list": (lambda: [0.0] * 10_000, lambda x: x[0]),
    "iterator": (itertools.count, next),
    "generator": (lambda: (x for x in range(9)), next),
    "cache": (lambda: functools.cache(lambda: 0.0), lambda x: x()),
}


def guard_of(value, read):
    with (trace := Trace()).during():
        read(value)
    return Guard([value], trace, torch.device("cpu"))


@pytest.mark.parametrize("name", WATCHED)
def test_a_change_is_seen(name):
    make, read, change = WATCHED[name]
    guard = guard_of(value := make(), read)
    assert guard.holds() and not guard.unwatched
    change(value)
    assert not guard.holds()


@pytest.mark.parametrize("name", UNWATCHED)
def test_what_cannot_be_watched_is_named(name):
    make, read = UNWATCHED[name]
    assert guard_of(make(), read).unwatched


class Table(rollcast.PPO):
    def setup(self):
        super().setup()
        self.table = np.zeros(200_000)

    def update(self, horizon):
        self.table[0] = horizon.number >= 4
        super().update(horizon)

    @rollcast.compiled
    def loss(self, batch):
        self.log("c", batch.values.detach() * 0 + (c := float(self.table[0])))
        return super().loss(batch) + c * batch.values.square().mean()


TASK = (*TASKS["discrete"], f"algo={__file__}:Table", "ppo.minibatch=32")


def test_such_a_loss_is_not_compiled(local):
    run = local(*TASK, "steps=768")
    assert run.finish()["exact"]
    assert [float(row["c"]) for row in runs.rows(run.out / "progress.csv")] == [0, 0, 0, 0, 1, 1]


def test_a_fault_that_is_found_late_names_the_updates_that_it_may_have_spoilt(local, monkeypatch):
    monkeypatch.setattr(Guard, "_enter_buffer", lambda *_: None)
    summary = local(*TASK, "steps=2176").finish()
    assert not summary["exact"] and summary["inexact_reasons"][0].startswith("updates 4 to 16 may be wrong")
    assert "may be wrong" in summary["health"]["compiled_step"]
