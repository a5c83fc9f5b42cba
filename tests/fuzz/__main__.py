"""Runs the file readers on corrupt files, and reports any outcome other than success or an `ovf.Error`.

    python -m tests.fuzz gguf --seconds 600

The cases run in a worker process, which is restarted if a case terminates it. A case's number is its seed.
"""

import argparse
import faulthandler
import logging
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

MAX_CPU_SECONDS = 20  # for one case, over all of its threads
MAX_MEMORY_BYTES = 2 << 30
MAX_CASES_PER_WORKER = 500  # so that memory that libraries never free does not accumulate to MAX_MEMORY_BYTES


def run_worker(options):
    """Run the cases, and print one line when each starts and another with its outcome."""
    import resource

    import psutil

    # RLIMIT_DATA only protects the machine. It counts untouched pages, so the peak RSS is checked separately.
    resource.setrlimit(resource.RLIMIT_DATA, (3 * MAX_MEMORY_BYTES,) * 2)
    fake_memory_info = psutil.virtual_memory()._replace(available=MAX_MEMORY_BYTES // 2)
    psutil.virtual_memory = lambda: fake_memory_info
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)  # the signal then terminates the process
    logging.disable()
    warnings.simplefilter("ignore")
    # Imported here, so that the limits and filters above also apply during the imports.
    from tests.fuzz.readers import FUZZ_TARGETS

    directory = Path(tempfile.mkdtemp(dir=options.worker))
    target = FUZZ_TARGETS[options.reader](directory)
    deadline = time.monotonic() + options.seconds
    for case in range(options.first, options.first + options.cases):
        (path := options.worker / "case").unlink(missing_ok=True)  # the previous case may still be mapped
        path.write_bytes(target.generate_file(random.Random(case)))
        print(case, "started", flush=True)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        try:
            outcome = "accepted" if target.exercise_file(path) else "rejected"
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-" not in frame.filename]
            locations = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
            outcome = f"{locations} {error!a:.200}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(case, outcome if peak_bytes < MAX_MEMORY_BYTES else f"peak RSS of {peak_bytes:,} bytes", flush=True)
        if peak_bytes >= MAX_MEMORY_BYTES or time.monotonic() > deadline:
            return


def run_fuzzer(reader, first_case=0, n_cases=10**9, seconds=math.inf):
    """Return the counts of accepted, rejected and failed cases, and print each failure."""
    counts = Counter()
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as directory:
        while counts.total() < n_cases and (remaining_seconds := deadline - time.monotonic()) > 0:
            for case, outcome in _iterate_worker_outcomes(
                reader, first_case + counts.total(), n_cases - counts.total(), remaining_seconds, directory
            ):
                is_failure = outcome not in ("accepted", "rejected")
                counts["failed" if is_failure else outcome] += 1
                if is_failure:
                    print(f"{reader} case {case}: {outcome}", flush=True)
    return counts


def _iterate_worker_outcomes(reader, first_case, n_cases, seconds, directory):
    command = [sys.executable, "-m", "tests.fuzz", reader, "--worker", directory, "--first", str(first_case)]
    command += ["--cases", str(min(n_cases, MAX_CASES_PER_WORKER)), "--seconds", str(seconds)]
    environment = os.environ | {"OV_FRONTEND_CACHE": directory, "OV_FRONTEND_CACHE_GB": "0"}
    outcome = None
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, cwd=Path(__file__).parents[2]
    ) as worker:
        for line in worker.stdout:
            case, outcome = line.rstrip().split(" ", 1)
            if outcome != "started":
                yield case, outcome
    if outcome == "started":
        yield case, "CPU timeout" if worker.returncode == -signal.SIGPROF else f"crashed ({worker.returncode})"
    elif worker.returncode:
        raise RuntimeError(f"the fuzzer's worker exited with status {worker.returncode} outside a case")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reader", choices=["gguf", "whisper", "ggraph", "sequence"])
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=10**9)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_worker(options)
    else:
        counts = run_fuzzer(options.reader, options.first, options.cases, options.seconds)
        print(f"{options.reader}: {counts.total()} cases, {dict(counts)}")
        sys.exit(bool(counts["failed"]))
