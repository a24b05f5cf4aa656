"""A policy as C: a user's program gets the actions of `Agent.act`, and it builds for a microcontroller."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import rollcast
from rollcast.results import c_export
from rollcast_config.reading import parse_assignments
from tests.support.envs import env

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
STRICT = ["-std=c99", "-pedantic-errors", "-Wall", "-Werror=implicit-function-declaration"]
MAIN = """
#include <math.h>
#include <stdio.h>
#include "policy.h"
int main(void) {
    static policy_state state;
    policy_output output;
    policy_reset(&state);
    for (int step = 0; step < 5; step++) {
        policy_input input = {{0.1f * step, step == 2 ? NAN : -0.3f, 1.0f * step}};
        int status = policy_act(&state, &input, &output);
        printf("%d %.9g\\n", status, output.action[0]);
    }
}
"""


def saved(folder, name, *assignments):
    agent = rollcast.Agent.new(
        name, parse_assignments(["policy.hidden=[8]", "policy.recurrent_size=4", *assignments])
    )
    torch.manual_seed(0)
    for parameter in agent.module.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape)
    agent.save(folder / "policy.safetensors")
    return folder / "policy.safetensors"


def test_a_users_program_gets_the_agents_actions_and_a_nan_leaves_the_memory_alone(tmp_path):
    file = saved(tmp_path, "Pendulum-v1", "policy.recurrent=gru", "env.frame_stack=2")
    printed = rollcast.export(file, c=tmp_path)
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run(["cc", *STRICT, "main.c", "policy.c", "-lm"], cwd=tmp_path, check=True)
    statuses, actions = np.array(subprocess.check_output(tmp_path / "a.out").split(), float).reshape(5, 2).T
    agent, state, frames, expected = rollcast.load(file), None, [], []
    for step in (0, 1, 3, 4):
        frames.append([0.1 * step, -0.3, step])
        action, state = agent.act(np.array((frames[:1] + frames)[-2:]), state)
        expected.append(action[0])
    assert statuses.tolist() == [0, 0, 1, 0, 0] and np.delete(actions, 2) == pytest.approx(expected, abs=1e-5)
    assert (
        actions[2] == 0
        and "agreed" in printed
        and not re.search(r"alloc|fopen", (tmp_path / "policy.c").read_text())
    )


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="gcc-arm-none-eabi is not installed")
@pytest.mark.parametrize(
    "task",
    [
        ["tests.support.mix:make", "env.kwargs={masks=true,action='mixed',image=true}", "env.frame_stack=2"],
        [
            "Pendulum-v1",
            "algo=sac",
            "policy.recurrent=long",
            "env.frame_stack=2",
            "env.frame_padding=[1,0,2]",
        ],
        ["Taxi-v4", "algo=dqn", "policy.recurrent=lstm"],
        ["Pendulum-v1", "algo=crossq", "policy.activation=gelu"],
        [env("Dot"), "policy.normalize_pixels=true", "env.frame_stack=3", "env.frame_padding=zeros"],
    ],
    ids=["images", "long", "choices", "crossq", "pixels"],
)
def test_it_links_for_a_cortex_m4_within_the_sizes_that_it_prints(tmp_path, task):
    printed = rollcast.export(saved(tmp_path, *task), c=tmp_path)
    flash, ram = (int(own.replace(",", "")) for own in re.findall(r"([\d,]+) bytes", printed))
    main = "static policy_state s; policy_input i; policy_output o;"
    main += "int main(void) { return policy_act(&s, &i, &o); }"
    (tmp_path / "main.c").write_text(
        f'#include "policy.h"\n{main}\nchar fits[sizeof s < {ram * 6 // 5 + 64} ? 1 : -1];\n'
    )
    flags = [*STRICT, *c_export._MICROCONTROLLER, "--specs=nano.specs", "--specs=nosys.specs"]
    subprocess.run(["arm-none-eabi-gcc", *flags, "main.c", "policy.c", "-lm"], cwd=tmp_path, check=True)
    text = int(subprocess.check_output(["arm-none-eabi-size", "a.out"], cwd=tmp_path).split()[6])
    assert flash < text < flash + 20_000 and b"malloc" not in subprocess.check_output(
        ["arm-none-eabi-nm", "a.out"], cwd=tmp_path
    )


@pytest.mark.long
def test_code_that_disagrees_is_not_written(tmp_path, monkeypatch):
    def spoiled(source):
        network, temporaries = honest(source)
        return network.replace("return a - b;", "return a + 1;"), temporaries

    honest = c_export._without_allocation
    monkeypatch.setattr(c_export, "_without_allocation", spoiled)
    with pytest.raises(rollcast.RollcastError, match="disagree"):
        rollcast.export(saved(tmp_path, "Pendulum-v1"), c=tmp_path / "out")
    assert not (tmp_path / "out").exists()
