"""Life inside an interpreter: import, the GIL, Ctrl-C, fork and exit."""

import sys

import numpy as np
import pytest

from support import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and /proc")

# Two tebibytes that take no memory. Reading them all would take far longer than a test may.
ENDLESS = "np.broadcast_to(np.ones(1 << 18), (1 << 20, 1 << 18))"
READER = """
        class Reader:
            shape, dtype = (1000, 4), np.dtype("f8")
            def __getitem__(self, records):
                read(records)
                return np.zeros(self.shape)[records]
"""


def test_importing_starts_no_driver_thread_or_framework():
    lines = run_script("""
        names = [open(f"/proc/self/task/{t}/comm").read() for t in os.listdir("/proc/self/task")]
        print([name for name in names if "pinflow" in name or "cuda" in name])
        print([line for line in open("/proc/self/maps") if "libcuda" in line or "OpenCL" in line])
        print([name for name in ("torch", "cupy", "jax") if name in sys.modules])
    """)
    assert lines == ["[]"] * 3


def test_other_threads_run_during_a_transfer():
    # Nothing else makes this thread give up the GIL.
    assert run_script("""
        values, go, seen = np.ones(1 << 24), threading.Event(), []
        pinflow.download(pinflow.upload(values))
        sys.setswitchinterval(1000)
        def count():
            while go.wait():
                seen.append(1)
                go.clear()
        threading.Thread(target=count, daemon=True).start()
        go.set()
        x = pinflow.upload(values)
        print(len(seen))
        go.set()
        pinflow.download(x, out=values)
        print(len(seen))
    """) == ["1", "2"]


@pytest.mark.parametrize(
    "job",
    [
        f"pinflow.map(len, {ENDLESS}, None)",
        f"collections.deque(pinflow.Feed({ENDLESS}, 4), 0)",
        "next(iter(pinflow.Feed(Reader(), 4)))",
        "next(iter(pinflow.prefetch(map(read, range(9)))))",
        "pinflow.upload(Reader())",
    ],
    ids=["map", "feed", "feed with a stuck reader", "prefetch with a stuck loader", "upload"],
)
def test_ctrl_c_ends_a_job_and_the_program_goes_on(job):
    assert run_script(f"""{READER}
        import collections
        read = lambda _: time.sleep(1000)
        pinflow.device_name()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            {job}
        except KeyboardInterrupt:
            print(pinflow.download(pinflow.upload(np.ones(1 << 20))).sum())
    """) == ["1048576.0"]


def test_ctrl_c_is_heard_while_a_file_loads(tmp_path):
    path = tmp_path / "sparse.npy"
    np.lib.format.open_memmap(path, "w+", "f8", (1 << 32,))
    # The report is left only by a load that ran to its end.
    assert run_script(f"""
        pinflow.device_name()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            pinflow.load({str(path)!r}, "uint8")
        except KeyboardInterrupt:
            print(pinflow.last_report())
    """) == ["None"]
    path.unlink()


def test_a_forked_child_gets_an_error_and_the_parent_s_data_is_right():
    assert run_script("""
        values = np.arange(1 << 24).reshape(64, -1)
        feed = pinflow.Feed(values, 4)
        batches = iter(feed)
        first = next(batches)
        if os.fork() == 0:
            uses = [lambda: next(batches), first.__dlpack__, lambda: pinflow.download(first),
                    lambda: pinflow.upload(values), lambda: feed.report, pinflow.trim]
            for use in uses:
                try:
                    use()
                except RuntimeError as error:
                    print("spawn instead of fork" in str(error))
            del first, batches, feed
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        arrived = np.concatenate([pinflow.download(batch) for batch in (first, *batches)])
        print(np.array_equal(arrived, values))
    """) == ["True"] * 6 + ["7", "True"]


def test_a_child_forked_before_first_use_has_its_own_device():
    assert run_script("""
        if os.fork() == 0:
            print(pinflow.download(pinflow.upload(np.ones(1 << 20))).sum())
        else:
            os.wait()
    """) == ["1048576.0"]


def test_a_program_may_end_with_work_under_way():
    assert run_script(f"""{READER}
        read = lambda _: time.sleep(0.002)
        loops = [iter(pinflow.Feed(Reader(), 20, shuffle=True)), iter(pinflow.Feed({ENDLESS}, 4)),
                 iter(pinflow.prefetch(iter(lambda: (np.ones(1 << 22),), None)))]
        batches = [next(loop) for loop in loops]
        capsule, pinned = batches[0].__dlpack__(), pinflow.pinned_empty(1 << 20)
        print("ending")
    """) == ["ending"]


def test_a_feed_may_be_collected_by_its_own_reader():
    assert run_script(f"""{READER}
        import gc
        dropped, collected = threading.Event(), threading.Event()
        def read(records):
            if records.start == 2:
                dropped.wait()
                gc.collect()
                collected.set()
        gc.disable()
        cycle = [iter(pinflow.Feed(Reader(), 1, order=[0, 2, 4]))]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        dropped.set()
        print(collected.wait(30))
    """) == ["True"]
