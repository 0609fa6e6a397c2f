"""Real processes, forked from one that has done the slow imports."""

import multiprocessing
import os
import pickle
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["litpost.cli.training", "peft", "pytest", "transformers.models.llama.modeling_llama"]
)


def _main(folder, variables, function, arguments):
    import torch

    os.chdir(folder)
    os.environ.update(variables)
    torch.set_num_threads(1)
    rank = variables.get("LOCAL_RANK", "0")
    with Path(f"rank{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    Path(f"rank{rank}.pickle").write_bytes(pickle.dumps(function(*arguments)))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def variables_of(ranks):
    """Each rank's environment variables."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    return [
        {"PL_GLOBAL_SEED": "0"} | (meeting | {"LOCAL_RANK": str(rank)} if ranks > 1 else {})
        for rank in range(ranks)
    ]


@contextmanager
def started(function, *arguments, ranks=1, folder=None):
    """`function(*arguments)` on each rank. What one prints goes to `rankN.log`."""
    processes = []
    for variables in variables_of(ranks):
        processes.append(
            _context.Process(target=_main, args=(folder or Path.cwd(), variables, function, arguments))
        )
        processes[-1].start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def exit_codes(processes, seconds=300):
    """None for a process that is still running."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    return [process.exitcode for process in processes]


def on_ranks(ranks, function, *arguments, folder=None):
    """What each rank returned."""
    folder = folder or Path.cwd()
    with started(function, *arguments, ranks=ranks, folder=folder) as processes:
        codes = exit_codes(processes)
    for rank in range(ranks):
        print(log_of(rank, folder), file=sys.stderr)
    assert codes == [0] * ranks
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(ranks)]


def log_of(rank, folder="."):
    return Path(folder, f"rank{rank}.log").read_text()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.01)
