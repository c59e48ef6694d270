"""Runs contenders in processes of their own: they prepare side by side, and are then timed one at a time."""

import contextlib
import faulthandler
import fcntl
import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback

READY = "ready"
_DONE = "done"


@contextlib.contextmanager
def device_turn(folder, alone):
    """Tuning and timing have the device alone, among all the benchmarks that work in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "device.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def _serve(connection, module, contender, name, settings):
    os.setsid()  # so that stopping a worker also stops its compilers
    os.dup2(2, 1)
    faulthandler.enable()
    try:
        for message in getattr(importlib.import_module(module), f"run_{contender}")(name, settings):
            connection.send(message)
            if message == READY:
                connection.recv()
    except Exception as error:
        if type(error).__module__ != "ingot":
            traceback.print_exc()
        connection.send({"failure": f"{type(error).__name__}: {error}"})
    connection.send(_DONE)


class Worker:
    def __init__(self, module, contender, name, settings):
        self.label = f"{name} ({contender})"
        self.result = {"stage": "starting"}
        self.state = None
        self.started = time.monotonic()
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, module, contender, name, settings))
        self.process.start()
        theirs.close()

    def receive(self):
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(5)
            self.stop(f"the worker died with status {self.process.exitcode}")
            return
        if message == _DONE:
            self.stop()
        elif message == READY:
            self.state = READY
            self.tell("ready")
        else:
            self.result.update(message)

    def resume(self):
        self.state = None
        with contextlib.suppress(OSError):  # if it has died, `receive` finds out
            self.connection.send(None)

    def stop(self, failure=None):
        if self.state == _DONE:
            return
        self.state = _DONE
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        stage = self.result.pop("stage")
        if failure := failure or self.result.get("failure"):
            self.result["failure"] = f"while {stage}: {failure}"
            self.tell(f"failed {self.result['failure']}")

    def tell(self, news):
        print(f"[{time.monotonic() - self.started:5.0f} s] {self.label}: {news}", file=sys.stderr, flush=True)


def _advance(workers, limit_s):
    """Until every worker is ready or done; those that take too long are stopped."""
    deadline = time.monotonic() + limit_s
    while busy := {worker.connection: worker for worker in workers if worker.state is None}:
        heard = multiprocessing.connection.wait(busy, max(0, deadline - time.monotonic()))
        for connection in heard:
            busy[connection].receive()
        if not heard:
            for worker in busy.values():
                worker.stop(f"passed the time limit of {limit_s:g} s")


def run_all(tasks, settings, module="bench.contenders"):
    """Maps each (contender, workload) to what the module's run_CONTENDER yields, and a "failure" if it ends early."""
    results = {}
    for start in range(0, len(tasks), settings.jobs):
        workers = {}
        try:
            for task in tasks[start : start + settings.jobs]:
                workers[task] = Worker(module, *task, settings)
            _advance(workers.values(), settings.time_limit)
            with device_turn(settings.work, alone=True):
                for worker in workers.values():
                    if worker.state == READY:
                        worker.resume()
                        _advance([worker], settings.timing_limit)
        finally:
            for worker in workers.values():
                worker.stop("interrupted")
        results.update({task: worker.result for task, worker in workers.items()})
    return results
