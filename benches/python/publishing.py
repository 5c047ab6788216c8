"""Times publishing from resident buffers to a folder, beside a plain write of the same bytes with fsync."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import crossrep
import numpy as np

TENSORS = 16


def write_plainly(path: Path, array: np.ndarray) -> float:
    start = time.monotonic()
    with open(path, "wb", buffering=0) as file:
        file.writelines(array.data for _ in range(TENSORS))
        os.fsync(file.fileno())
    seconds = time.monotonic() - start
    path.unlink()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--quick", action="store_true", help="a small size, only to see that it runs")
    options = parser.parse_args()
    mebibytes, rounds = (16, 1) if options.quick else (1024, 5)
    array = np.random.default_rng(0).random((mebibytes << 18) // TENSORS, np.float32)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        serve = [
            sys.executable,
            "-m",
            "crossrep",
            "serve",
            "--listen=127.0.0.1:0",
            "--workers=2",
            f"--store={folder}",
        ]
        with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr
                client = crossrep.Client(
                    next(it[1] for line in server.stderr if (it := re.search(r"listening on (\S+)", line)))
                )
                program = client.load(
                    f"HloModule m\nENTRY main {{ ROOT x = f32[{array.size}] parameter(0) }}"
                )
                buffers = [program.upload(array)[0] for _ in range(TENSORS)]
                plain, published = [], []
                for _ in range(rounds):
                    os.sync()
                    plain.append(write_plainly(Path(folder, "plain"), array))
                    os.sync()
                    start = time.monotonic()
                    client.publish("weights", buffers)
                    published.append(time.monotonic() - start)
                    client.delete("weights")
                    while any(Path(folder).rglob("*.safetensors")):
                        time.sleep(0.01)
            finally:
                server.kill()
    ours, theirs = statistics.median(published), statistics.median(plain)
    print(
        f"{mebibytes} MiB: publishing {ours:.2f} s, a plain write {theirs:.2f} s, ratio {ours / theirs:.2f}"
    )


if __name__ == "__main__":
    main()
