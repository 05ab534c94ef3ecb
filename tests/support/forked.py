"""Real commands and engines as processes of their own, forked from one that has imported torch already."""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

PATIENCE_SECONDS = 240


def fork(target, *arguments, cwd, output, errors=None, **environment):
    """`target(*arguments)` in a new process and session, with its output in files."""
    multiprocessing.set_forkserver_preload(["tests.support.warm"])
    setting = (str(cwd), os.environ | environment, str(output), str(errors or output))
    process = multiprocessing.get_context("forkserver").Process(
        target=_child, args=(setting, target, arguments)
    )
    process.start()
    return process


def fork_engine(run, mishap=None):
    """`python -m picca_engine RUN`. `mishap(run)` is called in that process first."""
    return fork(_engine, run.path, mishap, cwd=run.path.parent, output=run.log_file)


def exit_code(process):
    process.join(PATIENCE_SECONDS)
    if process.exitcode is None:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError("it never ended")
    return process.exitcode


@contextmanager
def forking(*, jobs=True):
    """Makes this process fork the engines and jobs that it would start afresh."""
    from picca_engine.contract import launching

    popen = partial(_popen_without_exec, fork_jobs=jobs)
    with mock.patch.object(launching, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen})):
        yield


def picca_tui(*arguments, fork_jobs=True):
    """A target: the command, whose engines and jobs are forked from it where they would be started afresh."""
    from picca_tui import cli

    sys.argv = ["picca-tui", *map(str, arguments)]
    with forking(jobs=fork_jobs):
        cli.main()


def _child(setting, target, arguments):
    cwd, environment, output, errors = setting
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, file in ((1, output), (2, errors)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT), number)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    target(*arguments)


def _engine(path, mishap, options=()):
    from picca_engine.contract.run_folder import RunFolder

    if mishap:
        mishap(RunFolder(Path(path)))
    sys.argv = ["picca_engine", str(path), *options]
    runpy.run_module("picca_engine", run_name="__main__")


def _popen_without_exec(command, fork_jobs, **options):
    if fork_jobs and "picca_engine.jobs" in command:
        sys.stdout.flush()
        job = partial(_job, *command[-2:], options.get("env") or {})
        return subprocess.Popen(command, preexec_fn=job, **options)
    if "picca_engine" not in command:
        return subprocess.Popen(command, **options)
    return subprocess.Popen(command, preexec_fn=partial(_in_place_of_exec, command, options), **options)


def _leave_the_parent():
    """Drops pytest's captured streams, and keeps the parent's garbage from closing the child's files."""
    gc.freeze()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


def _job(name, folder, environment):
    from picca_engine.jobs.__main__ import main

    code = 1
    try:
        _leave_the_parent()
        os.closerange(3, 4096)
        os.environ.update(environment)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        code = main(name, folder)
        # At its exit, a process waits for the thread that writes the cache.
        threading._shutdown()
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _in_place_of_exec(command, options):
    try:
        _leave_the_parent()
        (lock,) = options["pass_fds"]
        os.closerange(3, lock)
        os.closerange(lock + 1, 4096)
        os.environ.update(options["env"])
        path, *rest = command[command.index("picca_engine") + 1 :]
        _engine(path, None, rest)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
