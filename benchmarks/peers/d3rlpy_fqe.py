"""d3rlpy's fitted Q evaluation of the undiscounted return, with the share of steps left as an input.

python -m benchmarks.peers.d3rlpy_fqe LOG.npz ACTIONS.npy

ACTIONS are the policy's, for each logged observation. They travel in the observation's last columns.
"""

import sys

import d3rlpy
import numpy as np
import torch

STEPS = 10_000

if __name__ == "__main__":
    torch.set_num_threads(1)
    d3rlpy.seed(0)
    log, chosen = np.load(sys.argv[1]), np.load(sys.argv[2])
    ends, actions, discrete = (
        log["terminations"] | log["truncations"],
        log["actions"],
        chosen.dtype.kind == "i",
    )
    rows, starts = np.arange(len(ends)), np.flatnonzero(np.append(True, ends[:-1]))
    ages = rows - starts[starts.searchsorted(rows, "right") - 1]
    horizon, unit = ages.max() + 1, np.sqrt(np.square(log["rewards"]).mean())
    if not discrete:
        low, high = actions.min(0), actions.max(0)
        actions, chosen = (2 * (own - low) / (high - low) - 1 for own in (actions, chosen))
    seen, chosen = log["observations"], chosen.reshape(len(rows), -1)
    seen = np.column_stack(
        [(seen - seen.mean(0)) / (seen.std(0) + 1e-12), 1 - ages / horizon, chosen]
    ).astype("f")
    data = d3rlpy.dataset.MDPDataset(seen, actions, log["rewards"] / unit / np.sqrt(horizon), ends)

    policy = (d3rlpy.algos.DiscreteBCConfig() if discrete else d3rlpy.algos.BCConfig()).create()
    policy.build_with_dataset(data)
    policy.impl.inner_predict_best_action = lambda x: (
        x[:, -1].long() if discrete else x[:, -chosen.shape[1] :]
    )
    config = d3rlpy.ope.FQEConfig(
        gamma=1.0,
        learning_rate=1e-3,
        batch_size=256,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([128, 128]),
        target_update_interval=int(np.clip(STEPS / (2 * horizon), 10, 100)),
    )
    fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(policy, config)
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    fqe.fit(data, n_steps=STEPS, n_steps_per_epoch=STEPS, **quiet)
    values = fqe.predict_value(seen[starts], policy.predict(seen[starts]))
    print(values.mean() * unit * np.sqrt(horizon))
