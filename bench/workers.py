"""A pool of contenders, each in a process of its own. They prepare side by side, and take turns on the device.

Once all the contenders for a workload are ready, every other worker is paused, and they are timed one after another.
"""

import collections
import contextlib
import ctypes
import faulthandler
import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback

from bench.turns import Seat, Turn, lock_device

READY = "ready"
_BUSY, _WAITING, _DONE = "busy", "waiting", "done"
_SHARERS_MAX = 6  # each may hold gigabytes of activations and workspace
_PR_SET_PDEATHSIG = 1


def _serve(connection, idle_s, module, contender, name, settings):
    os.setsid()  # so that stopping a worker also stops its compilers
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a paused worker would outlive a killed pool
    os.dup2(2, 1)
    faulthandler.enable()
    settings.seat = Seat(connection, settings.work, idle_s)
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
    signal.pause()  # until it is killed: its exit would disturb the next contender's timing


class Worker:
    def __init__(self, context, module, contender, name, settings):
        self.task = contender, name
        self.result = {"stage": "starting", "stages": []}
        self.state, self.turn = _BUSY, Turn.NONE  # the turn that it has, or is waiting for
        self.started = self.asked = time.monotonic()
        self.idle_s = context.RawValue("d", 0)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.idle_s, module, contender, name, settings))
        self.process.start()
        theirs.close()

    @property
    def worked_s(self):
        return time.monotonic() - self.started - self.idle_s.value

    def receive(self):
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(5)
            self.stop(f"the worker died with status {self.process.exitcode}")
            return
        if isinstance(message, Turn):
            self.turn, self.asked = message, time.monotonic()
            self.state = _BUSY if message is Turn.NONE else _WAITING
        elif message == _DONE:
            self.stop()
        elif message == READY:
            self.state, self.asked = READY, time.monotonic()
        else:
            self.result.update(message)
            if "stage" in message:
                self.result["stages"].append((message["stage"], round(self.worked_s, 1)))

    def resume(self):
        self.state = _BUSY
        self.idle_s.value += time.monotonic() - self.asked
        with contextlib.suppress(OSError):  # if it has died, `receive` finds out
            self.connection.send(None)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.kill()

    def stop(self, failure=None):
        if self.state == _DONE:
            return
        self.state = _DONE
        if failure:
            self.kill()
        stage = self.result.pop("stage")
        if failure := failure or self.result.get("failure"):
            self.result["failure"] = f"while {stage}: {failure}"


class Pool:
    def __init__(self, tasks, settings, module, start_method, on_result):
        self.queue, self.settings, self.module = collections.deque(tasks), settings, module
        self.context, self.on_result = multiprocessing.get_context(start_method), on_result
        self.workers = []  # those alive, oldest first
        self.first_sharers, self.dying = [], []
        self.retried, self.results = set(), {}
        self.started = time.monotonic()

    def tell(self, worker, news):
        contender, name = worker.task
        print(f"[{time.monotonic() - self.started:5.0f} s] {name} ({contender}): {news}", file=sys.stderr, flush=True)

    def having(self, state):
        return [worker for worker in self.workers if worker.state == state]

    def holders(self):
        return [worker for worker in self.having(_BUSY) if worker.turn is not Turn.NONE]

    def ready_group(self):
        """The contenders for the first workload that has all of them ready."""
        unready = {name for _, name in self.queue} | {each.task[1] for each in self.workers if each.state != READY}
        names = [worker.task[1] for worker in self.workers if worker.task[1] not in unready]
        return [worker for worker in self.workers if names and worker.task[1] == names[0]]

    def grant(self):
        """Sharers go in rounds, between the turns of single workers. A round admits more until its first ones leave."""
        holders, waiting = self.holders(), self.having(_WAITING)
        sharers = [worker for worker in waiting if worker.turn is Turn.SHARED]
        loners = [worker for worker in waiting if worker.turn is Turn.ALONE]
        timing = bool(self.ready_group())
        if holders:
            is_open = set(holders) & set(self.first_sharers) or not (loners or timing)
            granted = sharers[: _SHARERS_MAX - len(holders)] if holders[0].turn is Turn.SHARED and is_open else []
        elif timing:
            granted = []
        elif loners and (self.first_sharers or not sharers):
            granted, self.first_sharers = loners[:1], []
        else:
            granted = self.first_sharers = sharers[:_SHARERS_MAX]
        for worker in granted:
            worker.resume()

    def admit(self):
        """A worker that waits leaves its core to another, but keeps its memory, so their number is bounded too."""
        while self.queue and len(self.having(_BUSY)) < self.settings.jobs:
            is_awaited = any(worker.task[1] == self.queue[0][1] for worker in self.workers)
            if not is_awaited and len(self.workers) > 1.5 * self.settings.jobs - 1:
                return
            self.workers.append(Worker(self.context, self.module, *self.queue.popleft(), self.settings))

    def listen(self):
        busy = {worker.connection: worker for worker in self.having(_BUSY)}
        limit_s = self.settings.time_limit
        left_s = min(limit_s - worker.worked_s for worker in busy.values())
        for connection in multiprocessing.connection.wait(busy, max(0, left_s)):
            busy[connection].receive()
        for worker in busy.values():
            if worker.state == READY:
                self.tell(worker, f"ready, after {worker.worked_s:.0f} s of work")
            elif worker.state == _BUSY and worker.worked_s > limit_s:
                worker.stop(f"passed the time limit of {limit_s:g} s")

    @contextlib.contextmanager
    def paused(self):
        busy, start = self.having(_BUSY), time.monotonic()
        for worker in busy:
            worker.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for worker in busy:
                worker.idle_s.value += time.monotonic() - start
                worker.signal(signal.SIGCONT)

    def time(self, worker):
        start, limit_s = time.monotonic(), self.settings.timing_limit
        worker.resume()
        while worker.state == _BUSY:
            if worker.connection.poll(max(0, start + limit_s - time.monotonic())):
                worker.receive()
            else:
                worker.stop(f"passed the time limit of {limit_s:g} s")
        self.tell(worker, f"timed in {time.monotonic() - start:.1f} s")

    def collect(self):
        """A worker that found the device's memory taken by the others has a second try."""
        for worker in self.having(_DONE):
            self.workers.remove(worker)
            worker.kill()
            self.dying.append(worker)
            if failure := worker.result.get("failure", ""):
                self.tell(worker, f"failed {failure}")
            if "out of memory" in failure and self.settings.jobs > 1 and worker.task not in self.retried:
                self.retried.add(worker.task)
                self.queue.append(worker.task)
            self.results[worker.task] = worker.result
            self.on_result(self.results)

    def bury(self):
        while self.dying:
            self.dying.pop().process.join()

    def run(self):
        while self.queue or self.workers:
            self.grant()
            if (group := self.ready_group()) and not self.holders():
                self.bury()
                with lock_device(self.settings.work, Turn.ALONE), self.paused():
                    for worker in group:
                        self.time(worker)
            else:
                self.admit()
                self.listen()
            self.collect()


def _driver_is_untouched():
    """A process cannot use CUDA if its parent had started the driver before the fork."""
    not_initialized = 3
    try:
        return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == not_initialized
    except OSError:
        return True


def set_up_inductor(settings):
    """Before PyTorch's compiler is imported. The workers share its cache, and leave each other some cores."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(settings.work / "inductor"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")


def preload(modules):
    """Imports once what every worker would, and returns the method by which to start them."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for module in modules:
        with contextlib.suppress(ImportError):  # the worker that needs it says so
            importlib.import_module(module)
    if _driver_is_untouched():
        return "fork"
    print("an import started the GPU's driver, so each worker imports for itself", file=sys.stderr)
    return "spawn"


def run_all(tasks, settings, module="bench.contenders", start_method="spawn", on_result=lambda results: None):
    """Maps each (contender, workload) to what the module's run_CONTENDER yields, and a "failure" if it ends early.

    Tasks start in order. A worker finds its `Seat` in `settings.seat`. `on_result` gets the map whenever it grows.
    """
    pool = Pool(tasks, settings, module, start_method, on_result)
    try:
        pool.run()
    finally:
        for worker in pool.workers:
            worker.kill()
        pool.dying += pool.workers
        pool.bury()
    return {task: pool.results[task] for task in tasks}
