"""Vowpal Wabbit's regret on the stream of `benchmarks.live`. A reward that never came counts as 0 for it too.

python -m benchmarks.peers.vw STREAM.npz
"""

import collections
import sys

import numpy as np
import vowpalwabbit

EXPLORATIONS = {"its default, ε = 0.05": "", "SquareCB": "--squarecb", "ε = 0.01": "--epsilon 0.01"}

if __name__ == "__main__":
    stream = dict(np.load(sys.argv[1]))
    means, (count, arms) = stream["means"], stream["means"].shape
    due = collections.defaultdict(list)
    for number, (decided, _) in enumerate(stream["told"]):
        due[max(decided, number + 1)].append(number)
    shared = ["shared |s " + " ".join(f"x{n}:{x}" for n, x in enumerate(own)) for own in stream["contexts"]]
    for name, flags in EXPLORATIONS.items():
        learner = vowpalwabbit.Workspace(f"--cb_explore_adf -q sa --quiet {flags}")
        random, taken, regret = np.random.default_rng(0), [], 0.0
        for number in range(count):
            for earlier in due[number]:
                arm, chance = taken[earlier]
                reward = 0 if stream["told"][earlier, 1] else means[earlier, arm] + stream["noise"][earlier]
                learner.learn(
                    [
                        shared[earlier],
                        *(f"0:{-reward}:{chance} " * (n == arm) + f"|a arm{n}" for n in range(arms)),
                    ]
                )
            chances = np.array(learner.predict([shared[number], *(f"|a arm{n}" for n in range(arms))]))
            taken.append((arm := int(random.choice(arms, p=chances / chances.sum())), chances[arm]))
            regret += means[number].max() - means[number, arm]
        print(f"  Vowpal Wabbit's with {name} is {regret:,.0f}")
