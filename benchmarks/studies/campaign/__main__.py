"""Run the campaign: print each failure, and then a count of each verdict."""

import argparse
import hashlib
import json
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.studies.campaign.cases import Case, draw
from benchmarks.studies.campaign.search import Maximum, maximum
from benchmarks.studies.campaign.verdicts import FAILURES, NO_MAXIMUM_FITTED, RIGHT, Verdict, judge

HERE = Path(__file__).parent
_AHEAD = 0.01  # a lead that shows the dense search to have missed the maximum


def seeds(text: str) -> list[int]:
    """From `0:2000`, `3,17` or a mixture."""
    spans = [[int(end) for end in span.split(":")] for span in text.split(",")]
    return [seed for span in spans for seed in (span if len(span) == 1 else range(*span))]


def source_hash() -> str:
    """Of the files that draw a case and find its dense maximum."""
    files = sorted(path for path in HERE.glob("*.py") if path.name not in ("__main__.py", "verdicts.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def cached_maximum(case: Case, path: Path) -> Maximum:
    if not path.exists():
        with np.errstate(all="ignore"):
            found = maximum(case.likelihood(), case.truth, case.effort)
        draft = path.with_suffix(f".{os.getpid()}")  # so that another run never reads half a file
        draft.write_text(json.dumps(found))
        draft.replace(path)
    return Maximum(*json.loads(path.read_text()))


def run(seed: int, cache: Path) -> tuple[str, Verdict, float]:
    """The case in words, its verdict, and the seconds of CPU that were not sparselmm's."""
    started = time.process_time()
    case = draw(seed)
    verdict = judge(case, cached_maximum(case, cache / f"{seed}.json"))
    return str(case), verdict, time.process_time() - started - verdict.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:3000,10000:10300", help=seeds.__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--cache", type=Path, default=HERE / ".cache", help="the folder that keeps the dense maxima")
    arguments = parser.parse_args()
    cache = arguments.cache / source_hash()
    cache.mkdir(parents=True, exist_ok=True)

    verdicts, checking = [], 0.0
    with ProcessPoolExecutor(arguments.workers, initializer=threadpool_limits, initargs=(1,)) as pool:
        results = pool.map(partial(run, cache=cache), arguments.seeds)
        for seed, (case, verdict, seconds) in zip(arguments.seeds, results, strict=True):
            verdicts.append(verdict)
            checking += seconds
            if verdict.name in (*FAILURES, NO_MAXIMUM_FITTED):
                print(f"{seed:5} {verdict.name} ({verdict.detail}): {case}", flush=True)
            elif verdict.lead > _AHEAD:
                print(f"{seed:5} right, and {verdict.lead:.3f} above the dense search: {case}", flush=True)

    counts = Counter(dict.fromkeys([RIGHT, *FAILURES], 0))
    counts.update(verdict.name for verdict in verdicts)
    print("\n" + "; ".join(f"{name}: {count}" for name, count in counts.items()))
    print(f"CPU: {sum(verdict.seconds for verdict in verdicts):.1f} s fitting, {checking:.1f} s drawing and checking.")
    sys.exit(any(counts[name] for name in FAILURES))


if __name__ == "__main__":
    main()
