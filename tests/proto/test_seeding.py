"""Seeds and random streams."""

import numpy as np

from rollcast_proto.seeding import Purpose, Streams, env_seed, stream


def test_seeds_and_streams():
    one, two = (
        [env_seed(seed, 16, index, step) for index in range(16) for step in range(2000)] for seed in (1, 2)
    )
    assert len({*one, *two}) == 64_000 and max(one) < 2**31
    streams = Streams(3, Purpose.ACTIONS)
    for index, counter in [(0, 0), (2, 9), (0, 0)]:
        assert np.array_equal(
            streams.at(index, counter).random(3, "f"),
            stream(3, Purpose.ACTIONS, index, counter).random(3, "f"),
        )
