"""Run seeded random programs. A failure is shrunk, and printed as a test."""

import argparse
import collections
import itertools
import math
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fuzz import cases, coverage, transcript
from fuzz.campaign import Worker
from fuzz.faults import FAULTS
from fuzz.probes import DTYPES


def parse():
    parser = argparse.ArgumentParser("make fuzz ARGS=...", description=__doc__)
    parser.add_argument("--seconds", type=float, help="how long to run; 60 unless --programs is given")
    parser.add_argument("--programs", type=int, help="how many programs to run")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="that of the first program")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many worker processes")
    parser.add_argument("--failures", type=int, default=1, help="how many failures to stop at")
    parser.add_argument("--gpu", action="store_true", help="the simulated one, unless COTAN_TEST_GPU=1")
    parser.add_argument("--plant", choices=FAULTS, help="a fault to put into the compiler first")
    return parser.parse_args()


class Campaign:
    def __init__(self, options):
        self.options, self.lock, self.counts, self.failed = options, threading.Lock(), collections.Counter(), []
        self.seeds = itertools.islice(itertools.count(options.seed), options.programs)
        self.deadline = time.monotonic() + (options.seconds or (math.inf if options.programs else 60))

    def work(self):
        with Worker(self.options.plant) as worker:
            for seed in self.seeds:
                if time.monotonic() > self.deadline or len(self.failed) >= self.options.failures:
                    return
                case = cases.draw(seed, self.options.gpu)
                outcome = worker.run(case)
                with self.lock:
                    if outcome.kind:
                        self.report(seed, *worker.shrink(case, outcome))
                    else:
                        self.count(case, outcome)

    def report(self, seed, case, outcome):
        self.failed.append(seed)
        print(f"\n# Program {seed} failed. Save this under tests/.")
        print(transcript.as_test(case, f"program_{seed}", outcome.message), flush=True)

    def count(self, case, outcome):
        settings = case.settings
        features = [name for name in ("donate", "eager", "symbolic", "mesh", "miniature") if getattr(settings, name)]
        self.counts.update([*outcome.covered, *features, settings.target, settings.threads, "clean"])
        if self.counts["clean"] % 1000 == 0:
            print(f"{self.counts['clean']} clean, {self.counts['judged by JAX']} of them judged by JAX", flush=True)

    def summarize(self):
        counts, primitives = self.counts, coverage.all_primitives()
        listed = lambda names: ", ".join(f"{name}: {counts[name]}" for name in names)
        print(f"\n{counts['clean']} programs ran clean, and JAX judged {counts['judged by JAX']} of them.")
        for title, names in ("Primitives", primitives - set(coverage.LEFT_OUT)), ("Dtypes", set(DTYPES)):
            missed = sorted(names - set(counts))
            print(f"{title}: {len(names) - len(missed)} of {len(names)}.", *["Not met:", *missed] * bool(missed))
        print(f"{len(coverage.LEFT_OUT)} more primitives are left out; tests/fuzz/coverage.py says why.")
        print("Vector widths:", listed(["host", "512", "avx2", "128"]))
        print("Threads:", listed(sorted(name for name in counts if type(name) is int)))
        print("Settings:", listed(["donate", "eager", "symbolic", "mesh", "miniature"]))
        if self.failed:
            print("Failed:", *self.failed)


def main():
    campaign = Campaign(options := parse())
    print(f"Starting at seed {options.seed}.", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            for job in [pool.submit(campaign.work) for _ in range(options.jobs)]:
                job.result()
        except KeyboardInterrupt:
            campaign.deadline = 0
    campaign.summarize()
    return bool(campaign.failed)


if __name__ == "__main__":
    sys.exit(main())
