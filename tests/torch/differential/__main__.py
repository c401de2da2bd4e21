"""Runs seeded programs beside eager, and prints the counts and the shrunk failures. Exits with 1 if any fails."""

import argparse
import logging
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import planner

from .isolation import judged, warm_up
from .judge import Outcome, Trial, trials_of
from .program import generate, pair
from .shrink import shrink
from .source import render


def seeds_in(text):
    ends = ([int(end) for end in part.split(":")] for part in text.split(","))
    return [seed for pair in ends for seed in (range(*pair) if len(pair) > 1 else pair)]


def arguments():
    parser = argparse.ArgumentParser("python -m tests.torch.differential", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=seeds_in, default="0:100", help="such as 0:5000 or 3,17,40:50")
    add("--jobs", type=int, default=1, help="programs that run at once")
    add("--budgets", type=int, default=5, choices=range(1, 6), help="how many of its five each program runs at")
    add("--pairs", action="store_true", help='run pairs of actions on a wide tensor, at "min" with splitting')
    add("--no-memory", action="store_true", help="do not look for silent misses of the budget")
    add("--card", action="store_true", help="run on the simulated card")
    add("--offload", action="store_true", help="likewise, with offloading")
    add("--shrink", type=int, default=10, metavar="N", help="how many unlike failures to shrink (10)")
    add("--out", type=Path, metavar="FOLDER", help="write shrunk programs there, and do not print them")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="after which one run has hung (60)")
    add("--show", action="store_true", help="only print the programs' source")
    return parser.parse_args()


def gravity(verdict):
    return list(Outcome).index(verdict.outcome)


def describe(verdict):
    return f"{verdict.outcome.value} at {verdict.budget!r}, split={verdict.trial.split}: {verdict.detail}"


def survey(tasks, jobs, judge):
    """Prints the counts, and gives each failing program with its gravest verdict."""
    runs, programs, used, failures = Counter(), Counter(), Counter(), []
    for program, verdicts in judge(tasks, jobs):
        runs.update(verdict.outcome for verdict in verdicts)
        programs.update({verdict.outcome for verdict in verdicts})
        used.update({name for verdict in verdicts for name in verdict.used})
        if failed := [verdict for verdict in verdicts if verdict.outcome.is_failure]:
            failures.append((program, min(failed, key=gravity)))
            print(f"seed {program.seed}: {describe(failures[-1][1])}", flush=True)
    print(f"\n{'':40}{'runs':>8}{'programs':>10}")
    for outcome in Outcome:
        print(f"{outcome.value:40}{runs[outcome]:8}{programs[outcome]:10}")
    counts = f"{used['recomputed']} recomputed, {used['split']} split, and {used['host_bytes']} offloaded"
    print(f"{len(failures)} of {len(tasks)} programs fail. {counts}.")
    return sorted(failures, key=lambda failure: (gravity(failure[1]), failure[0].seed))


def is_alike(one, other):
    return (one.outcome, one.error) == (other.outcome, other.error)


def shrunk(program, verdict, judge):
    verdicts = {program: verdict}

    def fails(candidate):
        [(_, [verdicts[candidate]])] = judge([(candidate, [verdict.trial])])
        return is_alike(verdicts[candidate], verdict)

    small = shrink(program, fails)
    return small, verdicts[small]


def explain(failures, most, folder, judge):
    """A failure with all the features of one already shrunk is listed with it, though its cause may be another."""
    for _ in range(most):
        if not failures:
            return
        small, verdict = shrunk(*failures.pop(0), judge)
        names = small.names()
        alike = [each for each in failures if is_alike(each[1], verdict) and names and names <= each[0].names()]
        failures = [each for each in failures if each not in alike]
        print(f"\n# Seed {small.seed} shrinks to: {', '.join(sorted(names)) or 'the plain program'}")
        print(f"# Failures with the same features: {', '.join(str(each[0].seed) for each in alike) or 'none'}")
        heading = "".join(f"# {line}\n" for line in describe(verdict).splitlines())
        source = render(small, verdict.budget, verdict.trial.split)
        print(heading + ("" if folder else source), end="", flush=True)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"seed_{small.seed}.py").write_text(heading + source, encoding="utf-8")


def main():
    given = arguments()
    programs = list(map(pair if given.pairs else generate, given.seeds))
    if given.show:
        print(*map(render, programs), sep="\n")
        return 0
    print(f"Judging {Path(planner.__file__).parent}", flush=True)
    logging.disable(logging.WARNING)
    warm_up()
    judge = partial(
        judged, timeout_s=given.timeout, on_card=given.card, offloads=given.offload, memory=not given.no_memory
    )
    tasks = [(each, [Trial("min", True)] if given.pairs else trials_of(each, given.budgets)) for each in programs]
    failures = survey(tasks, given.jobs, judge)
    explain(list(failures), given.shrink, given.out, judge)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
