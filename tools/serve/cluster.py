"""Starts a private Ray, or joins one. Ray reads its environment as it is imported, so that comes late."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ..checkout import ROOT
from ..host import GIB
from ..ports import LOOPBACK

LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray's own ports on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # ComfyUI would inherit Ray's 15
}


@contextmanager
def local() -> Iterator[None]:
    """Ray's logs and the replicas' files go into one folder, which is deleted at the end."""
    with tempfile.TemporaryDirectory(prefix="qf-") as folder:  # short, since it will hold sockets
        Path(folder, "qwen_fast").symlink_to(ROOT)  # so that Ray's processes can import a checkout too
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        os.environ.update(LOCAL, TMPDIR=folder, RAY_TMPDIR=folder, PYTHONPATH=path)
        # With the dashboard and the statistics off, Ray still starts this process, only for its statistics module.
        # That asks the cloud providers' metadata addresses which cloud it is in, and no option stops it.
        no_dashboard = patch("ray._private.node.Node.start_api_server")
        hook = {"worker_process_setup_hook": f"{__name__}.{keep_replicas_on_loopback.__name__}"}
        small = {"num_cpus": 0, "object_store_memory": GIB}  # nothing here asks for a core, and Ray holds no weights
        with no_dashboard, joined("local", include_dashboard=False, runtime_env=hook, **small):
            yield


def keep_replicas_on_loopback() -> None:
    """Ray Serve gives each replica a gRPC port on every interface, and no option changes that."""
    from ray._common.tls_utils import add_port_to_grpc_server

    on_loopback = partial(add_port_to_grpc_server, address=f"{LOOPBACK}:0")
    patch("ray.serve._private.replica.add_port_to_grpc_server", lambda server, _: on_loopback(server)).start()


@contextmanager
def joined(address: str, **options: Any) -> Iterator[None]:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, **options)
        signal.signal(signal.SIGTERM, handler)  # Ray's would end the replicas before their requests are answered
        yield
    finally:
        ray.shutdown()
