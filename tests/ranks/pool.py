"""Ranks that stay alive from test to test, and run the functions that they are sent.

pytest's process has used threads and devices, so it cannot fork. A `Pool` therefore starts this file as a server, which
imports the libraries once and forks a world of ranks for each size that is asked for. A world in which anything fails
is ended, and the next test gets a fresh one.
"""

import gc
import io
import marshal
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import traceback
import warnings
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from types import CodeType

import cloudpickle
import pytest
from fastai.callback import core
from launch import environment, free_port

BACKENDS = {"cpu": "gloo", "vgpu": "vccl"}
TIME_LIMIT = 300  # Seconds for a function on all ranks
GRACE = 5  # Seconds that the other ranks get to report after one has failed
# Whatever else a test needs, each rank imports for itself.
PRELOADED = [
    "spreading",
    "peft",
    *(f"torch.distributed.{name}" for name in ("fsdp", "pipelining", "tensor")),
    *(f"transformers.models.{family}.modeling_{family}" for family in ("gpt2", "gpt_neox", "llama", "t5")),
]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        # fastai's `Cancel...Exception`s name the wrong module, so they would arrive as copies that nothing catches.
        if isinstance(value, type) and issubclass(value, Exception) and getattr(core, value.__name__, None) is value:
            return getattr, (core, value.__name__)
        return super().reducer_override(value)


def pickled_call(function, arguments):
    """By value, the function takes pytest's rewritten assertions along, and no rank has to import its module."""
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    with io.BytesIO() as buffer:
        _Pickler(buffer).dump((function, arguments))
        return buffer.getvalue()


class Pool:
    """Runs functions on ranks whose devices are of one `kind`, a key of `BACKENDS`. They share dry runs in `traces`."""

    def __init__(self, kind, traces):
        self.kind, self.traces = kind, traces
        self.server = None

    def run(self, size, function, **arguments):
        """Call `function` on `size` ranks in the current folder, and fail with the traceback of each that raises."""
        call = pickled_call(function, arguments)
        if self.server is None:
            self._start()
        try:
            self.connection.send((size, Path.cwd(), call))
            failures = self.connection.recv()
        except BaseException:  # Such as Ctrl-C. The answer must not reach the next test.
            self.close()
            raise
        for log in sorted(Path.cwd().glob("rank*.log")):
            if text := log.read_text():
                print(f"--- {log.stem} ---\n{text}")
        if failures:
            pytest.fail("\n".join(f"Rank {rank} of {size}: {text}" for rank, text in failures.items()), pytrace=False)

    def _start(self):
        self.connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, __file__, self.kind, self.traces, str(theirs.fileno())]
            root = Path(__file__).parents[2]
            self.server = subprocess.Popen(command, cwd=root, env=environment(), pass_fds=[theirs.fileno()])

    def close(self):
        if self.server is not None:
            self.connection.close()  # The server then ends its ranks, and exits.
            self.server.wait()
            self.server = None


def work(connection, kind, rank, size, port):
    """The life of a rank. It answers each call with a traceback, or with None."""
    import torch
    import torch.distributed as dist

    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": size, "RANK": rank, "LOCAL_RANK": rank}
    os.environ.update({name: str(value) for name, value in settings.items()})
    device = None
    if kind == "vgpu":
        device = torch.device(kind, rank)
        torch.accelerator.set_device_index(rank)
    dist.init_process_group(BACKENDS[kind], device_id=device)
    while True:
        folder, call = connection.recv()
        os.chdir(folder)
        with open(f"rank{rank}.log", "a") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        try:
            function, arguments = pickle.loads(call)
            function(**arguments)
            if kind == "vgpu":
                unwaited = sys.modules["vgpu.distributed"].unwaited
                assert not unwaited, f"Nobody has waited for {len(unwaited)} collectives."
        except BaseException:  # What `pytest.raises` raises is no `Exception`.
            connection.send(traceback.format_exc())
        else:
            connection.send(None)
        function = arguments = None
        gc.collect()
        gc.freeze()  # What is left are caches, which would slow every later collection.


class World:
    def __init__(self, kind, size):
        self.processes, self.ranks = [], {}
        port = free_port()
        for rank in range(size):
            ours, theirs = Pipe()
            with theirs:
                process = multiprocessing.get_context("fork").Process(
                    target=work, args=(theirs, kind, rank, size, port)
                )
                process.start()
            self.processes.append(process)
            self.ranks[ours] = rank

    def run(self, folder, call, client):
        """What went wrong on each rank, the earliest failure first. Raises `EOFError` if the client has left."""
        for connection in self.ranks:
            connection.send((folder, call))
        failures, busy = {}, dict(self.ranks)
        deadline = time.monotonic() + TIME_LIMIT
        while busy and (ready := wait([*busy, client], max(0, deadline - time.monotonic()))):
            if client in ready:
                raise EOFError
            for connection in ready:
                rank = busy.pop(connection)
                if failure := self._answer(connection, rank):
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + GRACE)
        return failures | dict.fromkeys(busy.values(), "It was still running, and was ended.")

    def _answer(self, connection, rank):
        try:
            return connection.recv()
        except (EOFError, ConnectionError):
            self.processes[rank].join()
            return f"It died with the status {self.processes[rank].exitcode}."

    def end(self):
        for process in self.processes:
            process.kill()
            process.join()


def serve(kind, traces, client):
    warnings.simplefilter("ignore", FutureWarning)
    sys.path.insert(0, str(Path("tools").resolve()))
    if kind == "vgpu":
        import_module("devices").virtual_devices()
        import_module("vgpu.distributed")
    for name in PRELOADED:
        import_module(name)
    import_module("shared_traces").share_traces(traces)
    gc.freeze()  # A collection would make each rank copy the memory that it shares with this process.
    gc.set_threshold(50_000)
    worlds = {}
    try:
        while True:
            size, folder, call = client.recv()
            if size not in worlds:
                worlds[size] = World(kind, size)
            if failures := worlds[size].run(folder, call, client):
                worlds.pop(size).end()
            client.send(failures)
    except (EOFError, KeyboardInterrupt):
        pass
    finally:
        for world in worlds.values():
            world.end()


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), Connection(int(sys.argv[3])))
