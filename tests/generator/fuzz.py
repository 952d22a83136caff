"""Compares the backends on generated programs for as long as it is told, and shrinks each one that fails.

Programs run in a child process, so a crash or a hang is a failure like any other.
"""

import argparse
import faulthandler
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from generator.agreement import Case, Disagreement
from generator.shrinking import shrink

# A seed's remainder picks its backend, and whether gradients are compared.
KINDS = [
    ("native", False),
    ("cuda-interpreter", False),
    ("native", True),
    ("native", False),
    ("cuda-interpreter", True),
]
PATIENCE = 600  # seconds for one program


def attempt(case):
    """Gives the kind of fault with its details, or None with the number of calls that gave values."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    try:
        return None, case.check()
    except Disagreement as error:
        return f"different {str(error).split(':')[0]}", str(error)
    except Exception as error:
        return re.sub(r"\d+", "", f"{type(error).__name__}: {error}")[:60], traceback.format_exc(-6)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Child:
    def __init__(self):
        self.context, self.pool = multiprocessing.get_context("forkserver"), None
        self.context.set_forkserver_preload(["generator.agreement", "shapescript.compiler"])

    def attempt(self, case):
        self.pool = self.pool or ProcessPoolExecutor(1, self.context, faulthandler.enable, max_tasks_per_child=200)
        try:
            return self.pool.submit(attempt, case).result()
        except BrokenProcessPool:
            self.pool = None
            return "a crash or a hang", ""


def main():
    parser = argparse.ArgumentParser("python -m generator.fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=int(time.time()) * 1000, help="the first; each program has its own")
    parser.add_argument("--programs", type=int, help="stop after this many")
    parser.add_argument("--shrink", type=float, default=120, metavar="SECONDS", help="the most for each failure")
    options = parser.parse_args()
    deadline, child, tally = time.monotonic() + 60 * options.minutes, Child(), Counter()
    for done, seed in enumerate(itertools.islice(itertools.count(options.seed), options.programs), 1):
        backend, for_gradients = KINDS[seed % len(KINDS)]
        case = Case.of(seed, backend, for_gradients)
        fault, details = child.attempt(case)
        if fault:
            case = shrink(case, lambda other, fault=fault: child.attempt(other)[0] == fault, options.shrink)
            print(f"\nSeed {seed}: {fault}\n{case}\n{child.attempt(case)[1]}\n", flush=True)
        verdict = "failed" if fault else "agreed" if details else "agreed on errors only"
        tally[f"{backend}{' with gradients' * for_gradients}: {verdict}"] += 1
        if time.monotonic() > deadline:
            break
        if done % 50 == 0:
            print(f"Up to seed {seed}: {dict(sorted(tally.items()))}", flush=True)
    print(f"Seeds {options.seed} to {seed}: {dict(sorted(tally.items()))}")
    return any(key.endswith("failed") for key in tally)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["SHAPESCRIPT_CACHE"]:
        sys.exit(main())
