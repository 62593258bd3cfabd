"""Describes the service to Ray Serve: one gateway in front of the replicas."""

import argparse
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from ..host import ToolError
from ..worker import Job, Setup
from .gateway import Gateway, Limits
from .replica import Replica

NAME = "qwen-fast"
PER_REPLICA = 2  # one runs, and the next is at hand when it ends
QUEUE_PER_REPLICA = 16
SPARE = 64  # places at the gateway for refusals and the status


@contextmanager
def deployed(setup: Setup, jobs: Mapping[str, Job], options: argparse.Namespace) -> Iterator[int]:
    """Enters once the replicas are warm, and gives their number. Leaving waits for the requests that are under way."""
    cards = 0 if "--cpu" in setup.flags else int(ray.cluster_resources().get("GPU", 0))
    least = options.replicas or cards or 1
    most = options.max_replicas or least
    if least > cards > 0:
        raise ToolError(f"--replicas is {least}, and Ray has {cards} cards. Each replica takes one.")
    if most < least:
        raise ToolError(f"--max-replicas is {most}, which is fewer than the {least} replicas to start with.")
    limits = Limits(options.max_request_mb, options.max_queue or QUEUE_PER_REPLICA * most, options.timeout)
    scaling = {"min_replicas": least, "max_replicas": most, "target_ongoing_requests": PER_REPLICA}
    replicas = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(cards > 0)},
        autoscaling_config=scaling,
        max_ongoing_requests=PER_REPLICA,
        max_constructor_retry_count=1,  # at the start; once a replica has been warm, Ray tries without end
        health_check_period_s=2,
        graceful_shutdown_timeout_s=options.timeout,
    ).bind(setup, jobs, os.environ.get("OMP_NUM_THREADS"))
    gateway = serve.deployment(
        Gateway,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=limits.queue + SPARE,
    ).bind(replicas, limits)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": options.listen, "port": options.port})
    except RuntimeError as error:  # such as a port that is taken; the cause follows Ray's traceback
        raise ToolError(f"Ray Serve did not start. {str(error).strip().splitlines()[-1]}") from None
    with ExitStack() as stopping:
        stopping.callback(serve.delete, NAME)
        handle = _run(gateway)
        stopping.callback(lambda: handle.drain.remote().result())
        yield least


def _run(application: serve.Application) -> DeploymentHandle[Gateway]:
    try:
        return serve.run(application, name=NAME)
    except RuntimeError as error:
        message = serve.status().applications[NAME].deployments[Replica.__name__].message
        cause = re.split(r"\w+\.(?:Tool|Server)Error: ", message)[-1]  # what follows Ray's traceback
        raise ToolError(f"A replica did not start. {cause.strip() or error}") from None
