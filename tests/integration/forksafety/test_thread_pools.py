"""Real libraries whose thread pools do not survive a fork. Each script runs in a process of its own."""

import ctypes.util
import importlib.util
import os
import sys

import pytest
from support import reports, run, run_script, write_script

EPOCHS = """
    import os, sys, torch
    from torch.utils.data import DataLoader
    {setup}
    class Data:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            work()
            return index

    def train(timeout=0):
        loader = DataLoader(Data(), num_workers=2, worker_init_fn=lambda _: init(), timeout=timeout)
        for epoch in range(3):
            assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]
            assert epoch == 0 or setting() == before, "the trainer's setting was changed"
            evaluate()
            before = setting()
        print("finished", flush=True)
"""
STEADY = """
    import steadyloader
    steadyloader.install()
    train()
"""
# torch's loader waits seconds for stuck workers, so its first error is the end.
THEN_PLAIN = """
    steadyloader.uninstall()
    sys.excepthook = lambda *error: (print(error[1], flush=True), os.killpg(0, 9))
    train(timeout=2)
"""
HAZARDS = {
    "torch": """
    work = lambda: torch.ones(1 << 20).exp().sum()
    init = lambda: torch.set_num_threads(2)
    setting = torch.get_num_threads
    evaluate = lambda: (torch.set_num_threads(3), work())
    """,
    "torch, down to one thread and back": """
    work = lambda: torch.ones(1 << 20).exp().sum()
    init = lambda: torch.set_num_threads(2)
    setting = torch.get_num_threads
    evaluate = lambda: (torch.set_num_threads(1), work(), torch.set_num_threads(2), work())
    """,
    "cv2": """
    import cv2, numpy as np
    work = lambda: cv2.GaussianBlur(cv2.resize(np.zeros((900, 900, 3), "u1"), (1200, 1200)), (7, 7), 0)
    init = lambda: cv2.setNumThreads(2)
    setting = cv2.getNumThreads
    evaluate = lambda: (cv2.setNumThreads(8), work())
    """,
    "sklearn": """
    import numpy as np, sklearn.cluster, threadpoolctl
    points = np.random.rand(3000, 4)
    init = lambda: threadpoolctl.threadpool_limits(2, "openmp")
    evaluate = work = lambda: sklearn.cluster.KMeans(2, n_init=1, max_iter=2).fit(points)
    setting = lambda: [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    """,
    "tokenizers": """
    import os, tokenizers
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    evaluate = work = lambda: tokenizer.encode_batch(["a"] * 200)
    init = lambda: None
    setting = lambda: os.environ["TOKENIZERS_PARALLELISM"]
    """,
}
needs_opencv = pytest.mark.skipif(not importlib.util.find_spec("cv2"), reason="needs OpenCV")
TWO_THREADS = {"OMP_NUM_THREADS": "2"}


def outcome(result):
    status, output = result
    return status, output.splitlines()[-1], reports()


@pytest.mark.parametrize("hazard", HAZARDS)
def test_plain_pytorch_fails_and_steadyloader_does_not(hazard):
    if not importlib.util.find_spec(hazard.partition(",")[0]):
        pytest.skip("not installed")
    script = write_script(EPOCHS.format(setup=HAZARDS[hazard]) + STEADY + THEN_PLAIN)
    status, output = run([sys.executable, script], env=TWO_THREADS, start_new_session=True)
    assert output.count("finished") == 1 and reports() == [], output
    plain = output.partition("finished")[2]
    assert status != 0 and ("timed out" in plain or "DataLoader worker (pid" in plain), output


def test_blas_looks_after_itself():
    setup = """
    import numpy as np, threadpoolctl
    square = np.ones((400, 400))
    init = lambda: threadpoolctl.threadpool_limits(2, "blas")
    evaluate = work = lambda: (square @ square, torch.ones(400, 400) @ torch.ones(400, 400))
    setting = lambda: [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    """
    assert outcome(run_script(EPOCHS.format(setup=setup) + STEADY)) == (0, "finished", [])


def test_llvm_openmp_looks_after_itself():
    runtime = (
        os.environ.get("OPENMP_RUNTIME")
        or ctypes.util.find_library("omp5")
        or ctypes.util.find_library("omp")
    )
    if not runtime:
        pytest.skip("needs LLVM's or Intel's OpenMP runtime")
    setup = f"""
    import ctypes
    omp = ctypes.CDLL({runtime!r})
    region = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p)
    evaluate = work = lambda: omp.GOMP_parallel(region, None, 3, 0)
    init = lambda: None
    setting = omp.omp_get_max_threads
    """
    assert outcome(run_script(EPOCHS.format(setup=setup) + STEADY)) == (0, "finished", [])


@needs_opencv
def test_a_thread_that_is_busy_in_the_libraries_is_not_harmed():
    status, output = run_script("""
        import threading, cv2, numpy as np, torch
        from torch.utils.data import DataLoader

        picture = np.random.randint(0, 255, (600, 600, 3), "u1")
        blur = lambda: int(cv2.GaussianBlur(picture, (7, 7), 0).sum())
        cv2.setNumThreads(8), torch.set_num_threads(2)
        expected, results, done = blur(), set(), threading.Event()

        def preview():
            while not done.is_set():
                results.add((blur(), int(torch.ones(1 << 18).exp().sum() > 0), cv2.getNumThreads()))

        thread = threading.Thread(target=preview)
        thread.start()
        init = lambda _: cv2.setNumThreads(2)
        loader = DataLoader(range(2), num_workers=2, collate_fn=lambda _: blur(), worker_init_fn=init)
        try:
            assert all(list(loader) == [expected] * 2 for _ in range(40))
        finally:
            done.set()
        thread.join()
        assert results == {(expected, 1, 8)}
    """)
    assert status == 0 and {report["action"] for report in reports()} <= {"retried"}, output


@needs_opencv
def test_a_trainer_that_is_itself_a_fork_is_not_harmed_by_pools_that_it_lost():
    status, output = run_script("""
        import multiprocessing, sys, threading, cv2, numpy as np, torch
        from torch.utils.data import DataLoader

        cv2.setNumThreads(8), torch.set_num_threads(2)
        cv2.GaussianBlur(np.zeros((900, 900, 3), "u1"), (7, 7), 0), torch.ones(1 << 20).exp()

        def train():
            used = threading.Event()
            use = lambda: (torch.ones(1 << 20).exp(), used.set(), threading.Event().wait())
            threading.Thread(target=use, daemon=True).start()
            used.wait(), threading.Event().wait(0.5)
            assert len(list(DataLoader(range(4), num_workers=2))) == 4

        trainer = multiprocessing.get_context("fork").Process(target=train)
        trainer.start()
        trainer.join(30)
        trainer.kill()
        sys.exit(trainer.exitcode != 0)
    """)
    assert status == 0, output


@pytest.mark.slow
@pytest.mark.parametrize("count", ["1", "3"])
def test_threads_that_are_busy_in_blas_do_not_hang_the_fork(count):
    status, output = run_script(
        """
        import os, threading, numpy as np
        from torch.utils.data import DataLoader

        square, products, done = np.ones((500, 500)), set(), threading.Event()

        def multiply():
            while not done.is_set():
                products.add((square @ square).sum())

        threads = [threading.Thread(target=multiply, daemon=True) for _ in range(int(os.environ["COUNT"]))]
        for thread in threads:
            thread.start()
        assert all(len(list(DataLoader(range(2), num_workers=2))) == 2 for _ in range(20))
        done.set()
        for thread in threads:
            thread.join()
        assert products == {500**3}
        """,
        env={"OPENBLAS_NUM_THREADS": "2", "COUNT": count},
    )
    assert status == 0, output


def test_the_trainer_can_factorise_after_an_epoch():
    pytest.importorskip("scipy")
    assert run_script("""
        import numpy as np, scipy.linalg, threadpoolctl
        from torch.utils.data import DataLoader

        threadpoolctl.threadpool_limits(4, "blas")
        list(DataLoader(range(2), num_workers=2))
        print(scipy.linalg.lu_factor(2 * np.eye(200))[0].trace())
    """) == (0, "400.0\n")


def test_an_idle_thread_can_wake_and_factorise_during_the_fork():
    pytest.importorskip("scipy")
    assert run_script("""
        import concurrent.futures, os, time, numpy as np, scipy.linalg, threadpoolctl
        from torch.utils.data import DataLoader

        threadpoolctl.threadpool_limits(4, "blas")
        helper, results = concurrent.futures.ThreadPoolExecutor(1), []
        helper.submit(int).result(), time.sleep(0.1)
        factorise = lambda: results.append(scipy.linalg.lu_factor(2 * np.eye(200))[0].trace())
        os.register_at_fork(after_in_parent=lambda: (helper.submit(factorise), time.sleep(0.2)))
        list(DataLoader(range(2), num_workers=1))
        helper.shutdown()
        print(*results)
    """) == (0, "400.0 400.0\n")  # at the worker's fork, and at the template's


def test_an_idle_thread_that_wakes_during_the_fork_is_kept_off_the_blas_pool():
    assert run_script("""
        import concurrent.futures, os, time, numpy, threadpoolctl
        from torch.utils.data import DataLoader

        threadpoolctl.threadpool_limits(2, "blas")
        blas = threadpoolctl.ThreadpoolController().select(internal_api="openblas")
        counts = lambda: {copy["num_threads"] for copy in blas.info()}
        helper = concurrent.futures.ThreadPoolExecutor(1)
        helper.submit(int).result(), time.sleep(0.1)
        os.register_at_fork(before=lambda: print(counts(), flush=True))
        list(DataLoader(range(2), num_workers=1))
        print(counts())
    """) == (0, "{1}\n{1}\n{2}\n")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a user id of its own")
def test_no_pool_is_restarted_where_threads_are_scarce():
    pytest.importorskip("scipy")
    status, output = run_script("""
        import os, resource, numpy as np, scipy.linalg, threadpoolctl
        from torch.utils.data import DataLoader

        list(DataLoader(range(2), num_workers=1))  # while every module can still be read
        threadpoolctl.threadpool_limits(4, "blas")
        os.setuid(50_000 + os.getpid() % 10_000)
        resource.setrlimit(resource.RLIMIT_NPROC, (20, 100))  # joined threads still count for a moment
        assert len(list(DataLoader(range(2), num_workers=2))) == 2
        resource.setrlimit(resource.RLIMIT_NPROC, (100, 100))
        print(scipy.linalg.lu_factor(2 * np.eye(200))[0].trace())
        print(sum(copy["version"] == "0.3.30" for copy in threadpoolctl.threadpool_info()))
    """)
    assert status == 0, output
    *warnings, trace, fragile_copies = output.splitlines()
    assert (trace, len(warnings)) == ("400.0", int(fragile_copies)), output
    assert all("now uses 3 threads instead of 4" in warning for warning in warnings)


def test_guarding_blas_starts_no_pool_and_keeps_its_setting():
    status, output = run_script(
        """
        import os, threading, numpy as np, threadpoolctl
        from torch.utils.data import DataLoader

        def look(_):
            pools = threadpoolctl.ThreadpoolController().select(internal_api="openblas")
            return len(os.listdir("/proc/self/task")), {pool["num_threads"] for pool in pools.info()}

        threadpoolctl.threadpool_limits(2, "blas")
        reading, _ = os.pipe()
        threading.Thread(target=lambda: os.read(reading, 1), daemon=True).start()
        assert list(DataLoader(range(2), num_workers=2, collate_fn=look)) == [(1, {2})] * 2
        assert look(None)[1] == {2} and (np.ones((500, 500)) @ np.ones((500, 500))).sum() == 500**3
        """
    )
    assert status == 0, output


def test_a_thread_in_a_long_call_that_is_not_blas_is_not_waited_for():
    status, output = run_script(
        """
        import hashlib, threading, numpy as np
        from torch.utils.data import DataLoader
        from steadyloader.forksafety import thread_pools

        thread_pools._SECONDS_FOR_A_CALL = 1000
        np.ones((500, 500)) @ np.ones((500, 500))
        long_call = lambda: hashlib.pbkdf2_hmac("sha256", b"x", b"y", 2**31 - 1)
        threading.Thread(target=long_call, daemon=True).start()
        print(len(list(DataLoader(range(4), num_workers=2))))
        """,
        env={"OPENBLAS_NUM_THREADS": "2"},
    )
    assert (status, output) == (0, "4\n")


def test_gnu_openmp_is_made_safe_without_its_newer_functions():
    """Set OLD_LIBGOMP to try a copy that lacks `omp_pause_resource_all`, as torch 2.6's wheel does."""
    runtime = os.environ.get("OLD_LIBGOMP") or ctypes.util.find_library("gomp")
    if not runtime:
        pytest.skip("needs GNU's OpenMP runtime")
    setup = f"""
    import ctypes
    omp = ctypes.CDLL({runtime!r})
    omp.omp_set_num_threads(3)
    region = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p)
    evaluate = work = lambda: (omp.GOMP_parallel_start(region, None, 3), omp.GOMP_parallel_end())
    init = lambda: None
    setting = omp.omp_get_max_threads
    """
    script = write_script(EPOCHS.format(setup=setup) + STEADY + THEN_PLAIN)
    _, output = run([sys.executable, script], start_new_session=True)
    assert output.count("finished") == 1 and "timed out" in output and reports() == [], output
