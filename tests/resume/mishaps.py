"""What befalls a forked engine. Each is called in the engine's process, with its run, before it starts."""

import errno
import itertools
import os
import resource
import signal
from pathlib import Path

import psutil
import torch

from picca_engine.training import evaluations
from picca_engine.training.step import Optimiser


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def before_call(owner, name, nth, action, counts=lambda *_: True):
    """`action` gets the arguments of the nth call that counts."""
    original, calls = getattr(owner, name), itertools.count(1)

    def spied(*arguments, **options):
        if counts(*arguments) and next(calls) == nth:
            action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, spied)


def in_step(nth, action):
    before_call(Optimiser, "gradients", nth, lambda *_: action())


def killed_in_a_step(nth, run):
    in_step(nth, die)


def killed_in_an_evaluation(nth, run):
    """In one after a task, as the zero-shot one precedes every checkpoint."""

    before_call(evaluations, "_as_row", nth, die, lambda *_: any(run.checkpoints.glob("*.json")))


def killed_writing_a_checkpoint(nth, run):
    def write_half(file, content):
        with file.open("wb") as stream:
            stream.write(content[: len(content) // 2])
        die()

    before_call(Path, "write_bytes", nth, write_half, lambda file, _: run.checkpoints in file.parents)


def killed_syncing_or_pruning(nth, run):
    """Between a checkpoint's files, or with only some of an old one's deleted."""
    calls = itertools.count(1)
    for name in ("replace", "unlink"):

        def chosen(file, *_):
            return run.checkpoints in file.parents and file.exists() and next(calls) == nth

        before_call(Path, name, 1, die, chosen)


def killed_writing_an_event(nth, run):
    write = os.pwrite

    def write_half(file, line, offset):
        write(file, line[: len(line) // 2], offset)
        die()

    before_call(os, "pwrite", nth, write_half, lambda _, line, __: b'"type":"phase"' not in line)


def killed_after(cpu_seconds, run):
    signal.signal(signal.SIGPROF, die)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def signalled_in_a_step(number, nth, run):
    """As Slurm does it: every process of the job gets the signal."""
    in_step(nth, lambda: os.killpg(0, number))


def disk_fills(room, nth, run):
    """From that step on the run's folder can grow by `room` bytes, and by what is deleted from it."""

    def used():
        return sum(file.stat().st_size for file in run.path.rglob("*") if file.is_file())

    def fill():
        capacity, pwrite, write_bytes = used() + room, os.pwrite, Path.write_bytes

        def fitting(content):
            try:
                free = capacity - used()
            except FileNotFoundError:  # Another thread has just renamed its file.
                return fitting(content)
            if free <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return content[:free]

        def write_what_fits(file, content):
            if run.path not in file.parents:
                write_bytes(file, content)
            elif write_bytes(file, fitting(content)) < len(content):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        os.pwrite = lambda file, content, offset: pwrite(file, fitting(content), offset)
        Path.write_bytes = write_what_fits

    in_step(nth, fill)


def files_are_capped(most_bytes, nth, run):
    """The kernel's own refusal, as under a quota."""
    in_step(nth, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes)))


def memory_runs_out(nth, run):
    in_step(nth, lambda: torch.empty(2**60, dtype=torch.uint8))


def loader_is_killed(nth, run):
    def kill():
        worker = psutil.Process().children()[0]
        worker.kill()
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            pass

    in_step(nth, kill)


def data_vanishes(folder, nth, run):
    in_step(nth, lambda: folder.rename(folder.with_name("elsewhere")))
