"""The pool, Dask and a caller's executor. Every process here is one that the test starts."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from prophet.test_loads import safetensors
from study.cases import EXPERTS, MANY, Counting, answer, codes, column, study

import icdsl
from icdsl.study import scheduler, version
from icdsl.study.pool import Pool, WorkerLost

#: Far longer than anything here takes, so that only a hang reaches it.
PATIENCE = 120
FILED = """
param n = 1
param file = "loads.json"
place p { loads = file, devices = 2, slots = 2 * n }
study s { ask = p, vary { n = [1, 2], file = ["loads.json", "more.json"] } }
"""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@pytest.fixture(scope="module")
def wanted():
    return answer(icdsl.loads(MANY))


@pytest.fixture
def files(tmp_path):
    (tmp_path / "loads.json").write_text("[[1, 3]]")
    (tmp_path / "more.json").write_text("[[1, 4]]")
    return tmp_path


def test_a_worker_of_the_pool_may_die_without_the_others():
    with Pool(1) as pool:
        first = pool.submit(os.getpid).result()
        assert pool.submit(print, "no part of a reply").result() is None and pool.submit(os.getpid).result() == first
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()
        with pytest.raises(WorkerLost, match="exit status 3"):
            pool.submit(os._exit, 3).result()
        second = pool.submit(os.getpid).result()
        pool.submit(time.sleep, PATIENCE)
    assert second != first and not psutil.pid_exists(second)


def test_a_killed_worker_changes_no_row_even_from_a_thread(wanted):
    before, killed = set(psutil.Process().children()), []

    def kill_one(message):
        if "left" in message and not killed:
            killed.append((set(psutil.Process().children()) - before).pop())
            killed[0].kill()

    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(answer, icdsl.loads(MANY), workers=2, progress=kill_one).result()
    assert killed and found == wanted and set(psutil.Process().children()) <= before


def test_a_point_that_kills_every_worker_costs_that_point():
    def crash_on_the_second(call, arguments):
        if [arguments] == executor.calls[1:2]:
            raise WorkerLost("out of memory")
        return call(*arguments)

    executor = Counting(crash_on_the_second)
    found = answer(icdsl.loads(MANY, {"last": 3}), executor=executor)
    assert column(found, "code") == [None, "worker-lost", None] and len(executor.calls) == 4
    assert found.verified and codes(found) == ["worker-lost"]


def test_a_fault_at_one_point_costs_that_point(monkeypatch):
    plan = icdsl.questions.plan
    monkeypatch.setattr(
        icdsl.questions, "plan", lambda asked, *rest: 1 / (asked.loads[0][1] - 2) and plan(asked, *rest)
    )
    assert column(answer(icdsl.loads(MANY, {"last": 3})), "code") == [None, "internal-error", None]


def test_an_executor_that_breaks_leaves_the_rows_so_far():
    def break_after_two(call, arguments):
        if len(executor.calls) > 2:
            raise BrokenExecutor("gone")
        return call(*arguments)

    executor = Counting(break_after_two)
    found = answer(icdsl.loads(MANY, {"last": 4}), executor=executor, workers=1)
    assert column(found, "code") == [None, None, "not-run", "not-run"] and not found.verified
    assert codes(found) == ["executor-failed", "not-run"]


def test_a_worker_needs_none_of_our_files_and_is_sent_each_once(files):
    def out_of_reach(call, arguments):
        hidden = files.rename(files.with_name("hidden"))
        try:
            return call(*arguments)
        finally:
            hidden.rename(files)

    spec, executor = icdsl.loads(FILED, folder=files), Counting(out_of_reach)
    assert answer(spec, executor=executor, workers=1) == answer(spec)
    assert [len(call[3]) for call in executor.calls] == [1, 1, 0, 0]


def test_a_worker_that_lacks_a_file_asks_for_it(files):
    (files / "loads.json").write_text("[[10, 30]]")
    executor = Counting(lambda call, given: call(*given[:3], given[3] if len(executor.calls) > 1 else {}))
    found = study("ask = p, vary { slots = [2] }", EXPERTS, folder=files, executor=executor, workers=1)
    assert found.metrics["imbalance"] == 1.5 and len(executor.calls) == 2


def test_of_a_models_folder_only_the_config_is_sent(tmp_path):
    (tmp_path / "llama").mkdir()
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    (tmp_path / "llama/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 128} | sizes))
    (tmp_path / "llama/model.safetensors").write_text("weights")
    facts = """param batch = 1
        node box { device = std.h100, devices = 1 }
        job j { model { config = "llama" }, sequence = 8, global_batch = batch }
        segment split { on { nodes n { type = box, count = 1 } }, job = j }"""
    executor = Counting()
    assert study("ask = split, vary { batch = 2 }", facts, folder=tmp_path, executor=executor).verified
    assert [name for members in executor.calls[0][3].values() for name, _ in members] == ["llama/config.json"]


def test_files_that_share_a_folder_share_one_on_a_worker(tmp_path):
    """The files of one folder are the sources of one window. Together these are even, and apart they are not."""
    for name, row in {"a/rank0": [3, 1], "a/rank1": [1, 3], "b/rank0": [3, 1], "b/rank1": [3, 1]}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.safetensors").write_bytes(safetensors({"0_0": row}))
    files = json.dumps([f"{folder}/rank{rank}.safetensors" for folder in "ab" for rank in (0, 1)])
    facts = f"param n = 2\nplace p {{ loads = {files}, devices = n }}"
    for options in ({}, {"executor": Counting()}):
        found = study("ask = p, vary { n = 2 }", facts, folder=tmp_path, **options)
        assert found.metrics["imbalance"] == pytest.approx((1 + 1.5) / 2)


def test_a_worker_of_another_version_is_refused():
    with pytest.raises(icdsl.SpecError, match="worker-version"):
        answer(icdsl.loads(MANY), executor=Counting(lambda call, arguments: call("0.0.1", *arguments[1:])))


@pytest.mark.parametrize(
    "options",
    [{"workers": -1}, {"workers": True}, {"executor": 4}, {"store": 4}, {"scheduler": "head:1", "workers": 2}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(icdsl.SpecError, match="bad-argument"):
        answer(icdsl.loads(MANY), **options)


def test_a_script_needs_no_main_guard(tmp_path):
    script = f"import icdsl\nprint('once')\nprint(icdsl.plan(icdsl.loads({MANY!r}, {{'last': 1}}), only='s').accepted)"
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.stdout.split(), done.stderr) == (["once", "True"], "")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_after_a_kill_the_same_command_goes_on_to_the_same_result(tmp_path, stop):
    (tmp_path / "many.icn").write_text(MANY.replace("last = 40", "last = 150"))
    command = [sys.executable, "-m", "icdsl", "plan", "many.icn", "--only", "s", "--json", "--workers", "1"]
    where = {"cwd": tmp_path, "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, "text": True}
    # A shell's background job ignores Ctrl-C, and so would its children.
    where["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **where) as first:
        until(lambda: sum(len(file.read_bytes().split(b"\n\n")) for file in tmp_path.rglob("*.points")) > 3)
        assert psutil.Process(first.pid).children()
        first.send_signal(stop)
        # The worker shares this pipe, so it too has ended when this returns.
        out, err = first.communicate(timeout=PATIENCE)
    if stop == signal.SIGINT:
        assert json.loads(out)["answers"]["s"]["stopped"] == "cancelled" and "run the same command" in err
    second = subprocess.run(command, capture_output=True, timeout=PATIENCE, **where)
    assert 3 <= int(re.search(r"(\d+) of 150 points are taken", second.stderr)[1]) < 150
    whole = icdsl.plan(icdsl.load(tmp_path / "many.icn"), only="s", workers=0)
    assert (second.returncode, json.loads(second.stdout)) == (0, whole.to_dict())


def test_an_unreachable_scheduler_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with pytest.raises(icdsl.SpecError, match=r"unreachable-scheduler.*refused"):
        answer(icdsl.loads(MANY), scheduler=f"tcp://127.0.0.1:{port}")


def test_a_port_that_never_answers_is_an_error(monkeypatch):
    monkeypatch.setattr(scheduler, "CONNECT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(icdsl.SpecError, match="unreachable-scheduler"):
        answer(icdsl.loads(MANY), scheduler=f"127.0.0.1:{mute.getsockname()[1]}")


def test_without_dask_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(icdsl.SpecError, match="missing-dask"):
        answer(icdsl.loads(MANY), scheduler=f"127.0.0.1:{mute.getsockname()[1]}")


def test_dask_survives_the_loss_of_a_worker_and_reports_that_of_its_scheduler(files, wanted, monkeypatch):
    from distributed import Client

    with ExitStack() as stack:

        def start(name, *words):
            (files / name).mkdir()
            local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
            command = [sys.executable, "-m", "dask", *words, *local, "--scheduler-file", files / "scheduler.json"]
            own = os.environ | {"TMPDIR": str(files / name)}
            process = subprocess.Popen(command, cwd=files / name, env=own, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        head = start("head", "scheduler", "--port", "0")
        found = until(
            lambda: (file := files / "scheduler.json").exists() and re.search(r"tcp://[\d.:]+", file.read_text())
        )
        address, many = found[0], icdsl.loads(MANY)
        with monkeypatch.context() as patch, pytest.raises(icdsl.SpecError, match="no-workers"):
            patch.setattr(scheduler, "JOIN_SECONDS", 0)
            answer(many, scheduler=address)
        workers = [start(name, "worker", "--no-nanny", "--nthreads", "1") for name in ("a", "b")]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, PATIENCE)

        spec = icdsl.loads(FILED, folder=files)
        assert answer(spec, scheduler=address) == answer(spec)
        assert list(files.glob("a/icdsl-files-*/*/*.json")) and list(files.glob("b/icdsl-files-*/*/*.json"))

        with monkeypatch.context() as patch, pytest.raises(icdsl.SpecError, match="worker-version"):
            patch.setattr(icdsl, "__version__", "99.0")
            version.fingerprint.cache_clear()
            stack.callback(version.fingerprint.cache_clear)
            answer(many, scheduler=address)
        version.fingerprint.cache_clear()

        def killing(process):
            return lambda message: message.startswith("s: 5 of") and process.kill()

        assert answer(many, scheduler=address, progress=killing(workers[0])) == wanted
        assert workers[0].wait(PATIENCE) == -signal.SIGKILL

        monkeypatch.setattr(scheduler, "CONNECT_SECONDS", 2)
        cut = answer(many, scheduler=address, progress=killing(head))
        assert "unreachable-scheduler" in codes(cut) and not cut.verified and all(column(cut, "verified")[:3])
