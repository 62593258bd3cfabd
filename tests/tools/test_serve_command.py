"""`qwen-fast warm-up`, and then `serve` on its folder: one real Ray and two CPU replicas for all tests."""

import contextlib
import importlib.util
import ipaddress
import json
import os
import re
import select
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from service import ENDLESS, call, edit, lay_out, pixels, request

from qwen_fast.tools import cli
from qwen_fast.tools.checkout import python_command
from qwen_fast.tools.host import LAUNCH_ENVIRONMENT
from qwen_fast.tools.ports import LOOPBACK, free_port

QUEUE = 8


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def files(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    pytest.importorskip("triton")
    base = tmp_path_factory.mktemp("service")
    options = [str(lay_out(base)), "--cache", str(base / "cache"), f"--flags=--cpu --base-directory {base}"]
    command = python_command("qwen_fast.tools.cli", "warm-up", *options, "--mode", "exact")
    done = subprocess.run(command, env=LAUNCH_ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(base=base, options=options, printed=done.stdout, kernels=files(base / "cache" / "triton"))


class Service:
    def __init__(self, process, port):
        self.process, self.port, self.url = psutil.Process(process.pid), port, f"http://{LOOPBACK}:{port}"

    def run(self, *body, **options):
        return call(f"{self.url}/run", *body, **options)

    def replicas(self):
        return call(f"{self.url}/qwen_fast/status")[1]["replicas"]

    def comfyuis(self):
        """Each one's process, with its folder and its address."""
        found = []
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                flags = dict(word.partition("=")[::2] for word in child.cmdline())
                if folder := flags.get("--temp-directory"):
                    found.append(SimpleNamespace(process=child, folder=Path(folder), port=flags["--port"]))
        return found

    def busy(self):
        return [each for each in self.comfyuis() if call(f"http://{LOOPBACK}:{each.port}/queue")[1]["queue_running"]]

    def send(self, body):
        """Returns the open connection, on which the caller can leave."""
        data, connection = json.dumps(body).encode(), socket.create_connection((LOOPBACK, self.port))
        head = f"POST /run HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection


@pytest.fixture(scope="module")
def service(request):
    if importlib.util.find_spec("ray") is None:
        (pytest.fail if os.environ.get("QWEN_FAST_REQUIRE_RAY") else pytest.skip)("needs Ray Serve")
    warmed, port = request.getfixturevalue("warmed"), free_port()
    limits = f"--replicas 2 --port {port} --max-queue {QUEUE} --max-request-mb 1".split()
    command, log = python_command("qwen_fast.tools.cli", "serve", *warmed.options, *limits), warmed.base / "serve.log"
    with log.open("w") as out, subprocess.Popen(command, env=LAUNCH_ENVIRONMENT, stdout=out, stderr=out) as process:
        try:
            eventually(lambda: process.poll() is not None or "Serving on" in log.read_text())
            assert process.poll() is None, log.read_text()
            service = Service(process, port)
            service.at_start = service.replicas()
            yield service
        finally:
            process.terminate()


def test_warm_up_compiles_into_its_folder_and_says_what_ran(warmed):
    assert "cache: 1. New: 1." in warmed.printed
    assert "Runs: 1 not sped up." in warmed.printed
    assert "fell back" in warmed.printed
    assert (warmed.base / "cache" / "user").is_dir()
    assert not [name for name in ("user", "output", "temp") if files(warmed.base / name)]


@pytest.mark.gpu
def test_a_new_process_on_a_warmed_folder_compiles_no_kernel(tmp_path, capsys):
    command = [
        "warm-up",
        str(lay_out(tmp_path)),
        "--cache",
        str(tmp_path / "cache"),
        f"--flags=--base-directory {tmp_path}",
    ]
    assert [cli.main(command), cli.main(command)] == [0, 0]
    first, second = map(int, re.findall(r"New: (\d+)", capsys.readouterr().out))
    assert (first > 1, second) == (True, 0)


def test_replicas_are_warm_before_any_request_and_have_compiled_nothing(service, warmed):
    assert [replica["counters"]["runs"] for replica in service.at_start] == [{"not sped up": 1}] * 2
    assert files(warmed.base / "cache" / "triton") == warmed.kernels != {}
    caches = {each.process.environ()["TRITON_CACHE_DIR"] for each in service.comfyuis()}
    assert caches == {str(warmed.base / "cache" / "triton")}


def test_every_socket_is_on_loopback_and_ray_has_no_dashboard_process(service):
    processes = [service.process, *service.process.children(recursive=True)]
    ends = [end.ip for each in processes for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
    assert {ip for ip in ends if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback} == set() != set(ends)
    assert not [each for each in processes if any(word.endswith("dashboard.py") for word in each.cmdline())]


def test_concurrent_callers_each_get_their_own_picture_and_no_file_stays(service):
    reds = range(0, 240, 30)
    with ThreadPoolExecutor(len(reds)) as pool:
        codes, answers = zip(*pool.map(lambda red: service.run(request(edit(20), red)), reds), strict=True)
    assert set(codes) == {200}
    assert len({answer["replica"] for answer in answers}) == 2
    assert len({pixels(answer, "sampled") for answer in answers}) == len(reds)
    for red, answer in zip(reds, answers, strict=True):
        assert pixels(answer, "copy") == bytes((red, 90, 200)) * 32 * 32
        assert answer["outputs"]["sampler"]["qwen_fast"][0]["blocks"]["pack"] == 20
        assert pixels(answer, "sampled") == pixels(service.run(request(edit(20), red))[1], "sampled")
    assert [files(each.folder) for each in service.comfyuis()] == [{}, {}]


def test_a_model_goes_back_to_the_replica_that_has_it_and_a_cached_prompt_has_its_picture(service):
    body = request(edit(model="other"))
    first = service.run(body)[1]
    time.sleep(2)  # for the news to reach Ray's router
    later = [service.run(body)[1] for _ in range(8)]
    assert {(answer["replica"], pixels(answer, "sampled")) for answer in later} == {
        (first["replica"], pixels(first, "sampled"))
    }


def test_the_switch_that_warm_up_set_holds_for_a_workflow_of_stock_nodes(service):
    flow = edit()
    flow["sampler"]["class_type"] = "KSampler"
    for _ in range(2):  # the second is cached
        answer = service.run(request(flow))[1]
        (status,) = [status for output in answer["outputs"].values() for status in output.get("qwen_fast", ())]
        assert (status["mode"], status["blocks"]["pack"]) == ("exact", 2)
        assert len(pixels(answer, "sampled")) == 32 * 32 * 3


def changed(node, **inputs):
    flow = edit()
    flow[node]["inputs"].update(inputs)
    return request(flow)


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (changed("sampler", sampler_name="fastest"), 400, "Value not in list: sampler_name: 'fastest'"),
        (request(edit() | {"odd": {"class_type": "Absent", "inputs": {}}}), 400, "'Absent' not found"),
        ({"prompt": edit()}, 400, "Invalid image file: photo.png"),
        ({"prompt": edit(), "images": {"photo.png": "?"}}, 400, "base64"),
        ({"prompt": edit(), "images": {"foto.png": ""}}, 400, "No node of the workflow loads foto.png"),
        ({"prompt": {"nodes": []}}, 400, "Export (API)"),
        (edit(), 400, 'under "prompt"'),
        (b"{", 400, "not valid JSON"),
        (b" " * (10**6 + 1), 413, "limit of 1 MB"),
        ({"prompt": edit(), "images": {"photo.png": "dGV4dA=="}}, 422, "LoadImage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_cause(service, body, code, cause):
    found, answer = service.run(body)
    assert (found, cause in answer["error"]) == (code, True), answer
    assert [files(each.folder) for each in service.comfyuis()] == [{}, {}]


def test_only_json_on_its_own_routes_is_taken(service):
    assert service.run(request(edit()), kind="text/plain")[0] == 415
    assert call(f"{service.url}/prompt", {})[0] == 404
    assert {replica["replica"] for replica in service.replicas()} == {each["replica"] for each in service.at_start}


def test_a_full_queue_refuses_and_callers_that_leave_cancel_their_prompts(service):
    with contextlib.ExitStack() as callers:
        connections = [callers.enter_context(service.send(request(edit(ENDLESS), red))) for red in range(QUEUE + 1)]
        eventually(lambda: len(service.busy()) == 2)
        (refused,) = select.select(connections, [], [], 60)[0]
        assert refused.recv(12) == b"HTTP/1.1 503"
        assert call(f"{service.url}/health") == (200, {"warm_replicas": 2})
    eventually(lambda: not service.busy() and all("cancelled" in r["counters"]["runs"] for r in service.replicas()))
    assert service.run(request(edit()))[0] == 200


def test_when_a_replica_is_killed_in_mid_run_all_are_answered_and_it_is_replaced(service):
    with ThreadPoolExecutor(7) as pool:
        doomed = pool.submit(service.run, request(edit(ENDLESS)))
        (victim,) = eventually(service.busy)
        others = {red: pool.submit(service.run, request(edit(), red)) for red in range(1, 7)}
        next(as_completed(others.values()))
        victim.process.parent().kill()
    assert doomed.result() == (503, {"error": "The replica died, and is being replaced. Send the request again."})
    for red, future in others.items():
        code, answer = future.result()
        assert pixels(answer, "copy")[0] == red if code == 200 else (code, answer) == doomed.result()
    assert sum(future.result()[0] == 200 for future in others.values()) >= len(others) - 1
    replicas = eventually(lambda: len(found := service.replicas()) == 2 and found)
    (new,) = [each for each in replicas if each["replica"] not in [old["replica"] for old in service.at_start]]
    assert new["counters"]["runs"] == {"not sped up": 1}
    assert not victim.folder.exists()
    assert not victim.process.is_running() or victim.process.status() == psutil.STATUS_ZOMBIE


def test_a_comfyui_that_dies_takes_only_its_own_request_along(service):
    with ThreadPoolExecutor(1) as pool:
        doomed = pool.submit(service.run, request(edit(ENDLESS)))
        (victim,) = eventually(service.busy)
        victim.process.kill()
    assert doomed.result()[0] == 503
    assert [service.run(request(edit(), red))[0] for red in range(4)] == [200] * 4


def test_stopping_answers_the_queue_and_leaves_no_process_and_no_folder(service):
    processes, folder = service.process.children(recursive=True), service.comfyuis()[0].folder.parent
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(service.run, request(edit(60), red)) for red in range(6)]
        next(as_completed(answers))
        service.process.terminate()
    assert [answer.result()[0] for answer in answers] == [200] * 6
    assert service.process.wait(240) == 143
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes))
    assert not folder.exists()


@pytest.mark.parametrize("command", ["warm-up", "serve"])
def test_a_workflow_whose_picture_is_missing_is_refused_before_anything_starts(command, tmp_path, capsys):
    (tmp_path / "edit.json").write_text(json.dumps(edit()))
    assert cli.main([command, str(tmp_path / "edit.json"), "--cache", str(tmp_path / "cache")]) == 1
    assert "loads photo.png, which is neither beside it" in capsys.readouterr().err
