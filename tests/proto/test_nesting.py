"""The walk over nested values, and the tagged form in which they travel."""

import datetime

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from rollcast_env_server.hosted.values import from_wire, to_wire
from rollcast_proto import codec
from rollcast_proto.arguments import TAG, untagged
from rollcast_proto.messages import Result
from rollcast_proto.nesting import leaves, map_leaves


def test_leaves_come_by_sorted_key_and_a_list_is_entered_only_on_request():
    tree = {"b": (1, [2, 3]), "a": 4}
    assert list(leaves(tree)) == [(("a",), 4), (("b", 0), 1), (("b", 1), [2, 3])]
    assert map_leaves(str, tree, is_leaf=lambda _: False) == {"b": ("1", ["2", "3"]), "a": "4"}


def test_a_space_tells_a_tuples_entries_from_each_envs_own():
    space = spaces.Tuple([spaces.Text(3), spaces.Sequence(spaces.Discrete(2))])
    assert map_leaves(lambda _, rows: rows[1], space, (("ab", "c"), ((0,), (1, 1)))) == ("c", (1, 1))


def test_a_graph_stays_a_graph():
    assert map_leaves(lambda leaf: leaf, spaces.GraphInstance(np.ones(1), None, None)).edges is None


@pytest.mark.parametrize(
    "value",
    [
        {TAG: ["tuple", 1], "other": {2: None, (1, "a"): b"x"}},
        [2**70, np.float32(1), {3}, frozenset([4]), datetime.date(2020, 1, 2), (), []],
        np.array([[{"a": (1, 2)}, None]]),
        np.array(["one", "three"]),
        np.array(7, np.uint8),
    ],
)
def test_a_value_crosses_the_wire_as_it_is(value):
    sent = codec.encode(Result(number=0, value=to_wire(value)))
    arrived = from_wire(codec.decode([bytes(frame) for frame in sent]).value)
    assert data_equivalence(arrived, value, exact=True)
    assert not isinstance(arrived, np.ndarray) or arrived.flags.writeable


def test_a_config_file_has_none_of_the_wires_own_kinds():
    with pytest.raises(ValueError, match="none, tuple, set, dict, array, datetime, date, time"):
        untagged({TAG: ["space", "Discrete", {"n": 2}]})
