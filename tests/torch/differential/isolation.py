"""Judges each program in a process of its own, so that none can crash, hang or disturb another."""

import gc
import multiprocessing
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import torch

from .judge import Judge, Outcome, Trial, Verdict
from .program import Program, Use

# A fork starts at once, with everything imported.
CONTEXT = multiprocessing.get_context("fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn")


def warm_up():
    """Does the lazy imports here, so that no child pays for them."""
    torch.set_num_threads(1)
    judge = Judge(Program(steps=3, classes=1088, blocks=((Use("mlp", (Use("custom_op"),)),),) * 2))
    judge.verdict(Trial("min", True))
    gc.collect()
    gc.freeze()


def work(program, trials, options, pipe):
    torch.set_num_threads(1)
    judge = None
    for trial in trials:
        try:
            judge = judge or Judge(program, **options)
            pipe.send(bool(judge.eager))
            verdict = judge.verdict(trial)
        except Exception as error:  # from `report`, `remove`, the card or the judge
            verdict = Verdict(trial, Outcome.RAISED, traceback.format_exc(), error=type(error).__name__)
        pipe.send(verdict)
        if verdict.outcome is Outcome.LEFT_ON:
            return


@dataclass
class Job:
    program: Program
    trials: list
    verdicts: list = field(default_factory=list)
    has_run_eager: bool = False

    def start(self, options, timeout_s):
        self.pipe, writing = CONTEXT.Pipe(duplex=False)
        remaining = self.trials[len(self.verdicts) :]
        self.process = CONTEXT.Process(target=work, args=(self.program, remaining, options, writing), daemon=True)
        self.process.start()
        writing.close()
        self.deadline = time.monotonic() + timeout_s

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def next_verdict(self):
        trial = self.trials[len(self.verdicts)]
        if self.pipe.poll():
            try:
                if isinstance(message := self.pipe.recv(), Verdict):
                    return message
                self.has_run_eager = True
            except EOFError:
                self.process.join(5)
                outcome = Outcome.DIED if self.has_run_eager else Outcome.EAGER_DIES
                return Verdict(trial, outcome, f"exit code {self.process.exitcode}")
        return Verdict(trial, Outcome.HUNG) if time.monotonic() > self.deadline else None


def judged(tasks, jobs=1, timeout_s=60, **options):
    """Yields (program, verdicts) for each (program, trials), as they end. The options are `Judge`'s."""
    tasks, running = iter(tasks), []
    while True:
        while len(running) < jobs and (task := next(tasks, None)):
            running.append(Job(*task))
            running[-1].start(options, timeout_s)
        if not running:
            return
        wait([job.pipe for job in running], timeout=min(1, timeout_s))
        for job in list(running):
            if not (verdict := job.next_verdict()):
                continue
            job.verdicts.append(verdict)
            job.deadline = time.monotonic() + timeout_s
            if len(job.verdicts) == len(job.trials):
                job.stop()
                running.remove(job)
                yield job.program, job.verdicts
            elif verdict.outcome in (Outcome.EAGER_DIES, Outcome.DIED, Outcome.HUNG, Outcome.LEFT_ON):
                job.stop()
                job.start(options, timeout_s)
