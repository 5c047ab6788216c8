"""Data-parallel training that goes on while ranks are killed and added.

crossrep serve &
for rank in 0 1 2; do python examples/elastic.py --world-size 3 & done
kill -9 $!                        # the others go on
python examples/elastic.py &      # a newcomer, which gets the weights by broadcast
"""

import argparse

import crossrep
import numpy as np

TRUTH = np.linspace(-1, 1, 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world-size", type=int, help="of the first epoch; a newcomer leaves it out")
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    group = crossrep.join("elastic", options.world_size, newcomer=options.world_size is None)
    random, step, weights = np.random.default_rng(), 0, np.zeros_like(TRUTH)
    while True:
        try:
            # Survivors come first, so rank 0 has the state. It may be a step from another's, and its own counts.
            step, weights = group.broadcast((step, weights))
            print(
                f"epoch {group.epoch.number}: rank {group.rank} of {group.world_size} at step {step}",
                flush=True,
            )
            while step < options.steps and not group.newcomers():
                x = random.normal(size=(32, len(TRUTH)))
                gradient = group.all_reduce(x.T @ (x @ weights - x @ TRUTH) / len(x), "mean")
                step, weights = step + 1, weights - 0.001 * gradient
            if step == options.steps and group.agree():
                break
        except crossrep.PeerLostError as error:
            print(error, flush=True)
        group = group.reform()
        # Others may have seen the last vote pass, and be gone.
        if group.epoch.vote:
            break
    print(f"done at step {step}, {np.abs(weights - TRUTH).max():.6f} from the truth")
    group.close()


if __name__ == "__main__":
    main()
