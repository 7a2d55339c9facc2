"""Ranks that are forked from a process which has done their imports, and so start in a moment."""

import io
import multiprocessing
import os
import pickle
import sys
from dataclasses import replace
from types import SimpleNamespace

from gpu_worker.multiproc import rank_main

_IMPORTS = ["multiproc.rank_loop", "multiproc.rendezvous", "startup.builder", "multimodal.vision"]


def spawn(assignment, fakes=()):
    """In place of `_spawn` in multiproc/node.py. It gives as much of a `Popen` as that uses."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", *(f"gpu_worker.{name}" for name in _IMPORTS)])
    process = context.Process(target=_run, args=(assignment, fakes), daemon=True)
    process.start()
    return SimpleNamespace(poll=lambda: process.exitcode, kill=process.kill, wait=process.join)


def _run(assignment, fakes):
    for fake in fakes:
        fake().start()
    own = pickle.dumps(replace(assignment, parent=os.getppid()))
    sys.stdin = SimpleNamespace(buffer=io.BytesIO(own))
    rank_main.main()
