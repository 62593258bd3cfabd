"""Serve workflows over HTTP on Ray Serve, with one warm ComfyUI for each card."""

import argparse
import importlib.util
import signal

from .. import warm_up
from ..arguments import positive
from ..host import ToolError
from ..ports import LOOPBACK
from ..worker import Setup
from . import cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    Setup.add_arguments(parser, needs_cache=False)
    add = parser.add_argument
    add("--address", metavar="HOST:PORT", help="a Ray cluster to join; default: a private Ray on this machine")
    add("--replicas", type=positive, metavar="N", help="default: one for each card, or one on the CPU")
    add("--max-replicas", type=positive, metavar="N", help="let Ray add replicas under load, up to this many")
    add("--listen", default=LOOPBACK, metavar="IP", help="default: %(default)s")
    add("--port", type=positive, default=8000, help="default: %(default)s")
    add("--max-request-mb", type=positive, default=64, metavar="MB", help="default: %(default)s")
    add("--max-queue", type=positive, metavar="N", help="waiting and running requests; default: 16 for each replica")
    add("--timeout", type=positive, default=600, metavar="SECONDS", help="waiting included; default: %(default)s")


def run(options: argparse.Namespace) -> int:
    setup = Setup.of(options)
    jobs = warm_up.read_jobs(options, setup)
    if importlib.util.find_spec("ray") is None:
        raise ToolError("serve needs Ray Serve. In Qwen Fast's folder, run: python -m pip install '.[serve]'")
    with cluster.joined(options.address) if options.address else cluster.local():
        from .application import deployed

        with deployed(setup, jobs, options) as replicas:
            print(f"Serving on http://{options.listen}:{options.port}. Warm replicas: {replicas}.", flush=True)
            while True:
                signal.pause()
