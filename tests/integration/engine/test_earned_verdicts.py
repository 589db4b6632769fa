"""A sample is blamed only when nothing else explains its failure, on the libraries where that went wrong."""

import io
import multiprocessing
import os
import random
import re
import shlex
import sqlite3
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import servers
import torch
from support import (
    Noisy,
    Times,
    command,
    error,
    ids,
    outline,
    raised_by,
    reports,
    run_script,
    segfault,
    wait_for,
    write_script,
)
from torch.utils.data import IterableDataset, get_worker_info

from steadyloader import DataLoader


def skipping(dataset, workers=2, **options):
    return DataLoader(dataset, 4, num_workers=workers, on_bad_sample="skip", **options)


def attempts(fuse):
    return fuse.path.stat().st_size


# Exceptions that are not the sample's


class Client:
    def __init__(self):
        self.pid = os.getpid()

    def __reduce__(self):
        return Client, ()

    def __call__(self):
        if self.pid != os.getpid():
            raise RuntimeError("stale client")


def test_an_error_that_only_forks_raise_is_not_skipped_though_other_samples_load():
    incident, text = raised_by(skipping(Noisy(24, dict.fromkeys([6, 7, 20], Client()))))
    assert (incident.cause, incident.confidence, incident.sample) == ("fork-error", "proved", None)
    assert "Caught RuntimeError" in text and "--clean-start" in text


class ClientStream(IterableDataset):
    def __init__(self):
        self.client = Client()

    def __iter__(self):
        self.client()
        yield 0


def test_a_streams_first_error_is_tested_too():
    assert raised_by(DataLoader(ClientStream(), num_workers=1))[0].cause == "fork-error"


def test_s3fs_after_a_fork():
    pytest.importorskip("s3fs")
    with servers.serving(servers.Objects) as port:
        script = f"""
            import s3fs
            from torch.utils.data import DataLoader

            class Objects:
                def __init__(self):
                    self.files = s3fs.S3FileSystem(endpoint_url="http://127.0.0.1:{port}")
                def __len__(self): return 16
                def __getitem__(self, index): return int(self.files.cat_file(f"bucket/{{index}}"))

            assert Objects()[3] == 3
            print(sum(map(sum, DataLoader(Objects(), 4, num_workers=2))))
        """
        status, output = run_script(script, env=servers.OFFLINE_AWS)
        assert status == 1 and "[fork-error, proved]" in output and "--clean-start" in output, output
        assert run_script(script, "--clean-start", env=servers.OFFLINE_AWS) == (0, "tensor(120)\n")


def test_lmdbs_reader_table():
    pytest.importorskip("lmdb")
    script = """
        import lmdb
        from torch.utils.data import DataLoader

        class Rows:
            def __init__(self):
                self.env = lmdb.open("rows", max_readers=1, max_spare_txns=0)
                self.reading = self.env.begin()
            def __len__(self): return 16
            def __getitem__(self, index):
                with self.env.begin() as transaction:
                    return transaction.get(b"row", index)

        list(DataLoader(Rows(), 4, num_workers=2))
    """
    status, output = run_script(script, "--on-bad-sample", "skip")
    assert status == 1 and {record["cause"] for record in reports()} == {"shared-handle"}
    assert "dataset.env (Environment)" in output and "def env(self):" in output
    assert "--clean-start" not in output


class Cached(Noisy):
    def __getitem__(self, index):
        with sqlite3.connect("cache.db", timeout=0, isolation_level="EXCLUSIVE") as cache:
            cache.execute("insert into seen values (?)", [index])
            time.sleep(0.02)
        return super().__getitem__(index)


@pytest.mark.usefixtures("_no_clean_probe")
@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_a_locked_sqlite_file(policy):
    cache = sqlite3.connect("cache.db")
    cache.execute("create table seen (sample)")
    cache.close()
    loader = DataLoader(Cached(64), 4, num_workers=2, on_bad_sample=policy)
    with pytest.raises(sqlite3.OperationalError, match="database is locked"):
        list(loader)
    assert {incident.cause for incident in loader.incidents} == {"shared-handle"}


class WearsOut(Noisy):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        if self.loads > 14:
            raise ValueError("this worker's reader has gone bad")
        return super().__getitem__(index)


def test_a_sample_that_loads_alone_is_delivered_by_a_new_worker():
    loader = skipping(WearsOut(24), workers=1)
    assert ids(loader) == list(range(24))
    assert {(incident.cause, incident.action) for incident in loader.incidents} == {("transient", "retried")}


def test_one_verdict_serves_every_sample_with_that_error():
    first, later = Times(error, 1000), Times(error, 1000)
    loader = skipping(Noisy(40, {1: first, 33: later}), workers=1)
    assert len(ids(loader)) == len(ids(loader)) == 38
    assert attempts(first) > attempts(later) == 2 * 6  # twice, and with four other draws
    assert (
        "the first sample with this error fails alone in a clean interpreter" in loader.incidents[-1].tested
    )


# Crashes


class Sometimes:
    """Crashes on the loads, in whichever process, that the pattern marks."""

    def __init__(self, pattern):
        self.pattern, self.fuse = pattern, Times(None, 0)

    def __call__(self):
        self.fuse()
        if self.pattern[(attempts(self.fuse) - 1) % len(self.pattern)] == "x":
            segfault()


@pytest.mark.parametrize("pattern", ["xx...x..x", "xx.x"])
def test_a_sample_that_crashes_only_sometimes_is_skipped(pattern):
    loader = skipping(Noisy(8, {2: Sometimes(pattern)}))
    assert ids(loader) == [0, 1, 3, 4, 5, 6, 7]
    assert outline(loader) == [("native-crash-on-sample", "skipped", 2)]
    assert "It does not fail every time." in loader.incidents[0].evidence["notes"]


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_known_crasher_costs_one_attempt_an_epoch():
    fuse = Times(segfault, 1000)
    loader = skipping(Noisy(24, {9: fuse}), shuffle=True)
    list(loader)
    before = attempts(fuse)
    assert [len(ids(loader)) for _ in range(3)] == [23] * 3 and attempts(fuse) == before + 3
    assert outline(loader) == [("native-crash-on-sample", "skipped", 9)] * 4


PLUGIN = """
    import io, sys
    from PIL import Image
    from support import segfault
    from torch.utils.data import DataLoader

    def opener(file, name):
        return segfault() if file.read() == b"MINEbad" else Image.new("L", (1, 1), 200)

    Image.register_open("MINE", opener, lambda start: start[:4] == b"MINE")

    class Pictures:
        def __len__(self): return 8
        def __getitem__(self, index):
            try:
                return Image.open(io.BytesIO(b"MINEbad" if index == {bad} else b"MINE")).getpixel((0, 0))
            except OSError:
                return 0

    print([int(value) for batch in DataLoader(Pictures(), 4, num_workers=2) for value in batch])
"""


def test_a_clean_interpreter_without_the_scripts_plugin_proves_nothing():
    status, output = run_script(PLUGIN.format(bad=5), "--on-bad-sample", "skip")
    assert status == 0 and str([200] * 7) in output and "--clean-start" not in output
    assert [(record["cause"], record["sample"]["index"]) for record in reports()] == [
        ("native-crash-on-sample", 5)
    ]


def test_a_clean_start_is_compared_with_a_fork():
    assert run_script(PLUGIN.format(bad=None), "--clean-start")[0] == 0
    assert [(record["cause"], record["action"]) for record in reports()] == [
        ("clean-start-differs", "warned")
    ]


def test_a_sample_that_needs_the_scripts_plugin_is_not_skipped_under_a_clean_start():
    script = PLUGIN.format(bad=None).replace("return 0", "if index != 2: return 200\n                raise")
    assert run_script(script, "--clean-start", "--on-bad-sample", "skip")[0] == 1
    assert {record["cause"] for record in reports()} == {"clean-start-differs"}
    assert reports()[-1]["action"] == "raised" and "PIL.Image.OPEN" in reports()[-1]["summary"]


# Partners


class Mosaics:
    def __init__(self, fault):
        self.fault = fault
        for record in range(40):
            Path(f"{record}.txt").write_text("bad" * (record == 13))

    def __len__(self):
        return 40

    def __getitem__(self, index):
        for record in [index, *random.choices(range(40), k=3)]:
            if Path(f"{record}.txt").read_text():
                self.fault()
        return torch.tensor([index])


@pytest.mark.usefixtures("_no_clean_probe")
@pytest.mark.parametrize(("fault", "workers"), [(error, 0), (error, 2), (segfault, 2)])
def test_a_bad_partner_costs_one_sample_and_its_file_is_named(fault, workers):
    torch.manual_seed(1)
    random.seed(1)
    loader = skipping(Mosaics(fault), workers, max_bad_samples=1)
    assert [ids(loader) for _ in range(2)] == [[index for index in range(40) if index != 13]] * 2
    assert {(action, index) for _, action, index in outline(loader)} == {("skipped", 13), ("retried", None)}
    assert not workers or all(incident.evidence["open_files"][0] == "13.txt" for incident in loader.incidents)


def test_under_raise_the_sample_is_not_blamed_for_its_partner():
    torch.manual_seed(1)
    incident, text = raised_by(DataLoader(Mosaics(error), 4, sampler=[0, 1, 2, 3] * 50, num_workers=1))
    assert "only with certain random numbers" in text and incident.evidence["open_files"][0] == "13.txt"


# Outages


class Downloads(Noisy):
    """Its sample 20 takes the server down, once."""

    def __init__(self, port, seconds):
        super().__init__(40, {20: Times(lambda: Path("down").write_text(str(time.time() + seconds)))})
        self.port = port

    def __getitem__(self, index):
        row = super().__getitem__(index)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{self.port}/1"
        ).close()
        return row


class DownloadStream(Downloads, IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return (self[index] for index in range(info.id, 40, info.num_workers))


@pytest.mark.parametrize(("kind", "workers"), [(Downloads, 0), (Downloads, 2), (DownloadStream, 2)])
def test_an_outage_is_waited_out(kind, workers):
    with servers.serving(servers.Objects) as port:
        loader = skipping(kind(port, seconds=6), workers)
        assert sorted(ids(loader)) == list(range(40))
    kinds = [(incident.cause, incident.action) for incident in loader.incidents]
    assert kinds.count(("storage-outage", "warned")) == 1
    assert set(kinds) == {("storage-outage", "warned"), ("transient", "retried")}


def test_an_outage_is_waited_out_by_a_worker_that_has_yet_to_give_an_item():
    def start_late(worker):
        wait_for(lambda: not worker or Path("down").exists())

    with servers.serving(servers.Objects) as port:
        dataset = DownloadStream(port, seconds=6)
        dataset.faults = {4: dataset.faults[20]}
        loader = DataLoader(dataset, 2, num_workers=2, worker_init_fn=start_late, prefetch_factor=1)
        assert sorted(ids(loader)) == list(range(40))
    assert ("storage-outage", "warned", None) in outline(loader)


def test_a_stream_whose_storage_is_down_from_the_start_blames_no_item():
    Path("down").touch()
    with servers.serving(servers.Objects) as port:
        incident, text = raised_by(DataLoader(DownloadStream(port, seconds=6), 2, num_workers=2))
    assert (incident.cause, incident.sample) == ("storage-outage", None) and "503" in text


def test_an_outage_that_lasts_raises_the_storages_error_and_blames_no_sample():
    with servers.serving(servers.Objects) as port:
        loader = skipping(Downloads(port, seconds=600), max_recovery_time=4)
        assert "HTTP Error 503" in raised_by(loader)[1]
    assert outline(loader) == [("storage-outage", "warned", None), ("storage-outage", "raised", None)]


# Advice

HANDLES = {
    "cv2": ("cv2.VideoCapture('clip.avi')", "VideoCapture"),
    "decord": ("decord.VideoReader('clip.avi')", "VideoReader"),
    "lmdb": ("lmdb.open('rows')", "Environment"),
    "asyncio": ("asyncio.new_event_loop()", "_UnixSelectorEventLoop"),
}


@pytest.mark.slow
@pytest.mark.parametrize("library", HANDLES)
def test_a_handle_that_neither_forks_nor_pickles_is_named_with_its_fix(library):
    cv2 = pytest.importorskip("cv2")
    pytest.importorskip(library)
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (16, 16))
    writer.write(np.zeros((16, 16, 3), np.uint8))
    writer.release()
    script = f"""
        import concurrent.futures, {library}
        from torch.utils.data import DataLoader, Subset

        class Clips:
            def __init__(self):
                self.reader = {HANDLES[library][0]}
            def __len__(self): return 8
            def __getitem__(self, index):
                return self.reader and concurrent.futures.Future().result()  # as if for the reader's thread

        list(DataLoader(Subset(Clips(), range(8)), 4, num_workers=1))
    """
    status, output = run_script(script)
    assert status == 1 and f"dataset.dataset.reader ({HANDLES[library][1]})" in output, output
    assert "def reader(self):" in output and "--clean-start" not in output
    assert "def reader(self):" in run_script(script, "--clean-start")[1]


# What the report names


class Pictures:
    """As timm reads them: nothing in the failing frames holds the path."""

    def __init__(self):
        image = pytest.importorskip("PIL.Image")
        for index in range(16):
            image.effect_noise((32, 32), 50).save(f"{index}.jpg")
        for index in (3, 6, 14):
            os.truncate(f"{index}.jpg", 400)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        from PIL import Image

        return torch.tensor(
            [index, *Image.open(io.BytesIO(Path(f"{index}.jpg").read_bytes())).convert("RGB").size]
        )


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_file_that_was_read_through_a_file_object_is_named():
    assert raised_by(DataLoader(Pictures(), 4, num_workers=2))[0].evidence["open_files"] == ["3.jpg"]
    loader = skipping(Pictures(), 2)
    assert len(ids(loader)) == len(ids(loader)) == 13
    named = [incident.evidence["open_files"] for incident in loader.incidents]
    assert named == [["3.jpg"], ["6.jpg"], ["14.jpg"]] * 2


class SwallowsErrors(Noisy):
    def __getitem__(self, index):
        return self.faults.get(index, (torch.tensor([index]), 1))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("empty", [None, (None, 1)], ids=["whole", "part"])
def test_none_is_a_bad_sample_where_the_collate_function_cannot_take_it(empty, workers):
    dataset = SwallowsErrors(16, dict.fromkeys([2, 8, 9, 10, 11], empty))
    loader = skipping(dataset, workers)
    assert ids(rows for rows, _ in loader) == [0, 1, 3, 4, 5, 6, 7, 12, 13, 14, 15]
    assert outline(loader) == [("bad-sample", "skipped", index) for index in dataset.faults]
    replacing = DataLoader(dataset, 4, num_workers=workers, on_bad_sample="replace")
    assert [len(rows) for rows, _ in replacing] == [4] * 4
    assert raised_by(DataLoader(dataset, 4, num_workers=workers))[0].sample["index"] == 2
    coping = skipping(dataset, workers, collate_fn=len)
    assert list(coping) == [4] * 4 and not coping.incidents


def even(samples):
    assert len(samples) % 2 == 0
    return torch.stack(samples)


@pytest.mark.usefixtures("_no_clean_probe")
@pytest.mark.parametrize(("fault", "workers"), [(error, 0), (error, 2), (segfault, 2)])
def test_a_batch_that_the_collate_function_refuses_once_shrunk_is_refilled(fault, workers):
    loader = skipping(Noisy(8, {5: fault}), workers, collate_fn=even)
    assert ids(loader) == [0, 1, 2, 3, 4, 6, 6, 7]
    assert [entry[1:] for entry in outline(loader)] == [("replaced", 5)]
    assert "failed on the smaller batch" in loader.incidents[0].done


@pytest.mark.usefixtures("_no_clean_probe")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_skipped_sample_is_recorded_though_its_batch_fails(workers):
    loader = skipping(Noisy(4, {1: error}), workers, collate_fn=lambda samples: 1 / 0)
    raised_by(loader)
    assert outline(loader) == [("bad-sample", "warned", 1), ("collate-failure", "raised", None)]


def test_the_replay_line_can_be_pasted_and_keeps_no_secret():
    script = write_script("""
        import sys
        from support import Noisy, error
        from torch.utils.data import DataLoader
        list(DataLoader(Noisy(8, {int(sys.argv[1]): error}), 4, num_workers=1))
    """)
    errors = command("run", script, "5", "two words", "--api-key", "opensesame", "db.password=hunter22")[2]
    (line,) = re.findall(r"replay +steadyloader (.*)", errors)
    assert line.endswith("train.py 5 'two words' --api-key '[redacted]' 'db.password=[redacted]'")
    assert "opensesame" not in errors + str(reports()) and "hunter22" not in errors + str(reports())
    assert command(*shlex.split(line))[:2] == (1, "The fault came back: ValueError: broken record\n")


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_collate_function_that_changes_its_samples_gets_fresh_ones_the_second_time():
    def halves(samples):
        return even([sample.div_(2) for sample in samples]) * 2

    assert ids(skipping(Noisy(8, {5: error}), collate_fn=halves)) == [0, 1, 2, 3, 4, 6, 6, 7]


class NoneInAFork(Noisy):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except RuntimeError:
            return None


def test_a_sample_that_is_none_only_in_a_fork_is_not_skipped():
    assert raised_by(skipping(NoneInAFork(8, {6: Client()})))[0].cause == "fork-error"


class CachedDownloads(Downloads):
    def __getitem__(self, index):
        cache = vars(self).setdefault("cache", {})
        if index not in cache:
            cache[index] = super().__getitem__(index)
        return cache[index]


def test_a_cache_does_not_hide_an_outage():
    with servers.serving(servers.Objects) as port:
        assert sorted(ids(skipping(CachedDownloads(port, seconds=8)))) == list(range(40))


class Records(Noisy):
    def __init__(self):
        super().__init__(6, {2: error})
        self.source = multiprocessing.SimpleQueue()
        for record in range(12):
            self.source.put(record)

    def __getitem__(self, index):
        return self.source.get(), super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_that_the_program_catches_costs_a_shared_queue_no_record(workers):
    batches = iter(DataLoader(Records(), None, num_workers=workers))
    next(batches), next(batches)
    with pytest.raises(ValueError, match="broken record"):
        next(batches)
    assert [record for record, _ in batches] == [3, 4, 5]
