"""Several ranks as real processes with a gloo group, forked from one that has already imported torch."""

import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

from keepbest.distributed.peers import Peers
from keepbest.errors import WorkerLostError
from keepbest.recipe.context import WorkerContext
from keepbest.system import devices
from tests.support import standin

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torchmetrics",
        "tests.support.projects",
        "keepbest.executors.inline.executor",
        "keepbest.jobs.dispatch",
    ]
)


def on_ranks(count, work, *arguments, device="cpu", strategy="ddp", loader_workers=0, timeout=120):
    """Each rank's `work(place, *arguments)`. The first failure is raised, and ends the others."""
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = {}, []
        options = (f"file://{folder}/rendezvous", dict(os.environ), device, strategy, loader_workers, timeout)
        for rank in range(count):
            receiver, sender = _context.Pipe(duplex=False)
            processes.append(_context.Process(target=_rank, args=(rank, count, sender, work, arguments, *options)))
            processes[-1].start()
            sender.close()
            pipes[receiver] = rank
        try:
            return _collect(pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(pipes):
    results = {}
    while pipes:
        ready = multiprocessing.connection.wait(list(pipes), timeout=300)
        assert ready, "the ranks hang"
        for pipe in ready:
            try:
                kind, value = pipe.recv()
            except EOFError:
                raise WorkerLostError(f"Rank {pipes[pipe]} died.") from None
            if kind == "log":
                logging.getLogger("keepbest.ranks").log(*value)
            elif kind == "error":
                raise WorkerLostError(str(value)) if "gloo" in str(value) else value
            else:
                results[pipes.pop(pipe)] = value
    return [results[rank] for rank in sorted(results)]


def _rank(rank, count, pipe, work, arguments, address, environment, device, strategy, loader_workers, timeout):
    import pickle
    import signal

    def send(kind, value):
        pipe.send_bytes(
            pickle.dumps((kind, value))
        )  # Plain pickle: torch's own would share memory with a dead process.

    gc.freeze()  # Or its first collection would copy every page of the preloaded libraries.
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    handler = logging.Handler()
    handler.emit = lambda record: send("log", (record.levelno, record.getMessage().replace("%", "%%")))
    logging.getLogger("keepbest").addHandler(handler)
    logging.getLogger("keepbest").setLevel(logging.INFO)
    try:
        if standin.VARIABLE in environment:
            standin.install()
        devices.make_current(where := devices.of_worker(rank % devices.count() if device == "gpu" else None))
        if count > 1:
            backend = "nccl" if device == "gpu" and count <= devices.count() else "gloo"
            dist.init_process_group(backend, init_method=address, rank=rank, world_size=count)
        send("result", work(WorkerContext(where, Peers.of_world(timeout), strategy, loader_workers), *arguments))
    except Exception as error:
        error.add_note(traceback.format_exc())
        send("error", error)
    signal.pause()  # As a Ray worker does, so that no peer sees this one vanish.
