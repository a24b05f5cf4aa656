import pytest

import rollcast
from rollcast.launch.options import local_devices, ray_shares
from rollcast.placement import find_placement


def test_learners_get_a_gpu_each_and_replicas_those_that_are_left():
    assert local_devices("auto", 4, 2, 3) == (["cuda:0", "cuda:1"], ["cuda:2", "cuda:3", "cuda:0"])
    assert local_devices("auto", 0, 2, 1) == (["auto", "auto"], ["auto"])
    assert local_devices("cuda:3", 0, 1, 1) == (["cuda:3"], ["cuda:3"])
    for device, gpus in (("auto", 1), ("cuda:1", 0)):
        with pytest.raises(rollcast.UsageError, match="2 learners need a GPU each"):
            local_devices(device, gpus, 2, 1)


@pytest.mark.parametrize("gpus", [1, 2, 3, 8])
def test_ray_has_room_for_all_and_never_for_two_learners_on_one_gpu(gpus):
    for learners in range(gpus + 1):
        for replicas in range(1, 12):
            learner, replica = ray_shares(gpus, learners, replicas)
            free = [1 - learner] * learners + [1] * (gpus - learners)
            assert learner > 0.5 and sum((room + 1e-9) // replica for room in free) >= replicas


def test_a_run_that_has_begun_stays_on_its_kind_of_device(local):
    run = local("CartPole-v1", "steps=1")
    run.finish()
    assert find_placement({"env": {}}, run.folder) == (False, False)
