"""Trains a small convolutional network to read digits, on members that come and go.

crossrep serve &
for member in 1 2 3; do python examples/torch/train_elastic.py & done
kill -9 $!                            # the others go on
python examples/torch/train_elastic.py &    # a newcomer, which gets the state from them

The five lines that differ from plain DDP are marked.
"""

import argparse
import hashlib
import json
import signal

import crossrep.torch
import torch
from torch import Tensor, nn

# Each digit, five pixels high and three wide.
GLYPHS = "75557 26227 71747 71717 55711 74717 74757 71122 75757 75717"


def digits(count: int) -> tuple[Tensor, Tensor]:
    """Images of 12 by 12 pixels, each with a digit at a random place, and much noise."""
    random = torch.Generator().manual_seed(0)
    labels = torch.randint(10, [count], generator=random)
    images = 0.3 * torch.randn(count, 1, 12, 12, generator=random)
    rows = [[[int(row) >> bit & 1 for bit in (2, 1, 0)] for row in glyph] for glyph in GLYPHS.split()]
    corners = torch.randint(8, [count, 2], generator=random).tolist()
    for image, glyph, (top, left) in zip(images, torch.tensor(rows)[labels], corners):
        image[0, top : top + 5, left : left + 3] += glyph
    return images, labels


def set_up() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return model, torch.optim.AdamW(model.parameters(), 3e-3)


def fingerprint(model: nn.Module) -> str:
    return hashlib.sha256(b"".join(it.numpy().tobytes() for it in model.state_dict().values())).hexdigest()[
        :16
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--name", default="digits")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--min-size", type=int, default=2)
    parser.add_argument("--checkpoint", help="a folder, for when all members are lost")
    parser.add_argument("--log-every", type=int, default=500)
    parser.add_argument("--stay", action="store_true", help="do not exit at the end, as a Deployment needs")
    options = parser.parse_args()
    (images, labels), (model, optimizer) = digits(4096), set_up()

    state, settings = {"model": model, "optimizer": optimizer}, {"checkpoint": options.checkpoint}
    job = crossrep.torch.Elastic(options.name, state, min_size=options.min_size, **settings)  # 1
    network = job.ddp(model)  # 2
    sampler = job.sampler(len(images), batch_size=16)  # 3
    for step in job.steps(options.steps):  # 4
        batch = next(sampler)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(images[batch]), labels[batch])
        loss.backward()
        if job.commit():  # 5
            optimizer.step()
            if step % options.log_every == 0:
                print(
                    json.dumps({"step": step, "rank": job.rank, "of": job.world_size, "loss": loss.item()}),
                    flush=True,
                )

    accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
    print(
        f"done: {accuracy:.1%} of the digits are read right, by the weights {fingerprint(model)}", flush=True
    )
    if options.stay:
        job.close()
        signal.pause()


if __name__ == "__main__":
    main()
