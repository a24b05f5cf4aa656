"""The games' learning figures, from the presets. Runs resume, so this can be stopped and started again.

python -m benchmarks.games [spread] [tictactoe] [connect-four] [--out runs/games]
"""

import argparse
from pathlib import Path

import rollcast
from benchmarks import runs

GAMES = {
    "spread": "mpe2.simple_spread_v4:parallel_env --set policy.central_critic=true",
    "tictactoe": "pettingzoo.classic.tictactoe_v3:env",
    "connect-four": "pettingzoo.classic.connect_four_v3:env --set eval.every_steps=125k",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("games", nargs="*", metavar="GAME", help=f"all unless set: {', '.join(GAMES)}")
    parser.add_argument("--out", type=Path, default=Path("runs/games"))
    options = parser.parse_args()
    for game in options.games or GAMES:
        for seed in range(3):
            summary = runs.train(out := options.out / f"{game}-{seed}", *GAMES[game].split(), "--seed", seed)
            if game == "spread":
                scores = f"training {summary['mean_return']:.1f}, evaluation {rollcast.evaluate(out, episodes=200).mean:.1f}"
            else:
                episodes = 2000 if game == "tictactoe" else 400
                scores = f"against random play {rollcast.evaluate(out, against='random', episodes=episodes).outcomes}"
            if game == "connect-four":
                quarter = min(out.glob("policies/step-*"))
                outcomes = rollcast.evaluate(out, against=quarter, sample=True, episodes=400).outcomes
                scores += f", against its first quarter {outcomes}"
            print(f"{game}, seed {seed}: {scores}", flush=True)


if __name__ == "__main__":
    main()
