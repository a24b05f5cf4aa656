"""deploy/slurm/train.sbatch on a real Slurm of one node, in a network namespace."""

import os
import sys
from pathlib import Path

import pytest

from benchmarks import runs
from benchmarks.runs import ROOT
from rollcast_runtime.files import read_json
from tests.support.programs import attempt, output, tool

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

CONFIG = """
ClusterName=test
SlurmctldHost=node
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={folder}/controller
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node CPUs=2
PartitionName=all Nodes=node Default=YES
"""


class Slurm:
    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        # It uses no cgroups, but would look for them in /sys, where a network namespace has none.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.variables = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        hosts.add("node")
        for daemon in (tool("slurmctld", "-D"), tool("slurmd", "-D", "-N", "node")):
            named = ["unshare", "--uts", "sh", "-c", 'hostname node && exec "$@"', "-", *daemon]
            hosts.start("node", named, env=self.variables)
        idle = hosts.command("node", ["sinfo", "--noheader", "--format=%T"])
        runs.wait_for(lambda: "idle" in attempt(idle, env=self.variables).stdout, "the node", every=0.5)

    def __call__(self, *words):
        return output(self.hosts.command("node", words), env=self.variables, cwd=self.folder).strip()

    def job(self, number):
        return dict(word.partition("=")[::2] for word in self("scontrol", "show", "job", number).split())


def test_a_job_that_runs_out_of_time_and_is_preempted_ends_in_the_same_weights(hosts, tmp_path):
    slurm = Slurm(hosts, tmp_path)
    arguments = ["CartPole-v1", "--steps", "60k", *runs.sets("env.count=8", "env.group_size=4")]
    script = ROOT / "deploy/slurm/train.sbatch"
    job = slurm("sbatch", "--parsable", "--cpus-per-task", 2, "--output", "job.log", script, *arguments)
    out = tmp_path / f"runs/slurm-{job}"

    # The first is what `--signal` sends near the time limit, and the second is how Slurm preempts.
    interruptions = [("scancel", "--batch", "--signal", "USR1"), ("scontrol", "requeue")]
    for restarts, interruption in enumerate(interruptions, start=1):
        goal = runs.updates(out) + 2
        runs.wait_for(lambda goal=goal: runs.updates(out) >= goal, "some updates", seconds=300)
        slurm(*interruption, job)
        runs.wait_for(lambda n=restarts: slurm.job(job)["Restarts"] == str(n), "the requeue", every=0.2)
        runs.wait_for(lambda: slurm.job(job)["JobState"] == "PENDING", "the job to end", every=0.2)
        summary = read_json(out / "summary.json")
        assert summary["status"] == "interrupted" and summary["updates"] == runs.updates(out) >= goal
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")

    runs.wait_for(
        lambda: slurm.job(job)["JobState"] in ("COMPLETED", "FAILED"), "the end", seconds=400, every=1
    )
    assert slurm.job(job)["ExitCode"] == "0:0" and len(read_json(out / "status.json")["env_servers"]) == 2
    assert runs.train(tmp_path / "local", *arguments)["exact"] and read_json(out / "summary.json")["exact"]
    assert runs.outcome(out) == runs.outcome(tmp_path / "local")
