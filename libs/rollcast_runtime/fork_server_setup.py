"""Configures a fork server when it is imported. Only `processes.ForkServer` may cause that import."""

import gc
import os
import signal
import sys

from rollcast_runtime import system

assert sys.platform == "linux"

system.start_family()
system.die_with(os.getppid())
system.set_title("fork server")
# Slurm and systemd send SIGTERM to every process at once. The children must survive it long enough to save.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
gc.disable()  # imports make no garbage, and a collection in a child would copy every shared page
