"""d3rlpy on a dataset, for ever. It marks each 100 gradient steps.

python -m benchmarks.peers.d3rlpy bc|iql FILE WIDTH THREADS
"""

import sys

import d3rlpy
import numpy as np
import torch

from benchmarks.workloads import mark_update

if __name__ == "__main__":
    algo, file, width, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    arrays = np.load(file)
    columns = "observations", "actions", "rewards", "terminations", "truncations"
    data = d3rlpy.dataset.MDPDataset(*(arrays[name] for name in columns))
    layers = d3rlpy.models.VectorEncoderFactory([int(width)] * 2)
    shared = {"batch_size": 256, "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    if algo == "bc":
        config = d3rlpy.algos.BCConfig(encoder_factory=layers, policy_type="stochastic", **shared)
    else:
        networks = {f"{name}_encoder_factory": layers for name in ("actor", "critic", "value")}
        config = d3rlpy.algos.IQLConfig(**networks, **shared)
    config.create().fit(
        data,
        n_steps=10**9,
        n_steps_per_epoch=100,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        epoch_callback=lambda *_: mark_update(),
    )
