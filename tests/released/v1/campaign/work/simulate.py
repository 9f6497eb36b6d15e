"""A simulated training loop that needs only Python: it sleeps, and prints what a real one would."""

import argparse
import math
import os
import random
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--steps", type=int, default=30)
arguments = parser.parse_args()
ranks = int(os.environ.get("WORLD_SIZE", 1))

load_s = arguments.batch * 0.001 / max(1, arguments.workers)
compute_s = arguments.batch * 0.0002
exchange_s = 0.002 * math.log2(ranks)
noise = random.Random(0)

for step in range(1, arguments.steps + 1):
    began = time.perf_counter()
    time.sleep((max(load_s, compute_s) if arguments.workers else load_s + compute_s) + exchange_s)
    loss = 0.3 + 2 * math.exp(-step * arguments.batch * ranks / 250) + noise.gauss(0, 0.02)
    print(f"step {step} | loss {loss:.4f} | {(time.perf_counter() - began) * 1000:.2f} ms")
