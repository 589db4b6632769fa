"""webdataset and Hugging Face streaming, with a worker killed in the middle of an epoch."""

import json
import textwrap

import pytest
from support import command, reports, write_script

pytestmark = pytest.mark.slow

PRELUDE = """
import io, json, os, signal, sys, tarfile, time, torch
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME="hf")

def write_shards(damaged=None):
    for shard in range(4):
        with tarfile.open(f"shard-{shard}.tar", "w") as tar:
            for number in range(100 * shard, 100 * shard + 100):
                content = b"junk" if number == damaged else b"%d" % number
                member = tarfile.TarInfo(f"item{number}.cls")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))

def epoch(loader, kill_at=None):
    seen, batches = [], iter(loader)
    for step, batch in enumerate(batches):
        seen += (batch["id"] if isinstance(batch, dict) else batch[0]).tolist()
        if step == kill_at:
            batches._workers[0].kill()
    return seen

def hugging_face():
    import datasets
    for shard in range(4):
        with open(f"{shard}.jsonl", "w") as file:
            file.writelines(json.dumps({"id": n}) + "\\n" for n in range(100 * shard, 100 * shard + 100))
    stream = datasets.load_dataset("json", data_files="?.jsonl", streaming=True, split="train")
    return stream.map(lambda row: time.sleep(0.003) or row)
"""


def job(body, *arguments):
    status, output, errors = command(*arguments, write_script(PRELUDE + textwrap.dedent(body)))
    return status, errors + output


def trained(body, *flags):
    """What the script says on its last line, and each recovery's outcome and account."""
    status, output = job(body, "run", *flags)
    assert status == 0, output
    evidence = [report["evidence"] for report in reports()]
    result = json.loads(output.rpartition("RESULT")[2].splitlines()[0])
    return result, [(each.get("recovery"), each.get("recovery_note")) for each in evidence]


SHUFFLED = """
    import webdataset
    write_shards()
    dataset = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=100).shuffle(50).decode().to_tuple("cls")
    print("RESULT", epoch(torch.utils.data.DataLoader(dataset, 4, num_workers=2), kill_at=40))
"""


def test_shuffled_webdataset_comes_back_from_a_standby():
    seen, [(outcome, _)] = trained(SHUFFLED, "--stream-standby")
    assert sorted(seen) == list(range(400)) and outcome == "verified"


def test_shuffled_webdataset_can_be_continued():
    seen, [(outcome, _)] = trained(SHUFFLED, "--on-stream-loss", "continue")
    assert set(seen) == set(range(400)) and len(seen) > 400 and outcome == "differs"


def test_resampled_webdataset_comes_back_from_a_standby():
    body = """
        import webdataset
        write_shards()
        shards = webdataset.WebDataset("shard-{0..3}.tar", resampled=True, shardshuffle=False)
        dataset = shards.shuffle(50).decode().to_tuple("cls").with_epoch(240)
        print("RESULT", epoch(torch.utils.data.DataLoader(dataset, 4, num_workers=2), kill_at=70))
    """
    seen, [(outcome, _)] = trained(body, "--stream-standby")
    assert len(seen) == 480 and outcome == "verified"


def test_detshuffle_with_persistent_workers_needs_no_setting():
    body = """
        import webdataset as wds
        write_shards()
        def run(kill_at):
            dataset = wds.DataPipeline(
                wds.SimpleShardList("shard-{0..3}.tar"), wds.detshuffle(seed=1), wds.split_by_worker,
                wds.tarfile_to_samples(), wds.detshuffle(50, 20), wds.decode(), wds.to_tuple("cls"),
            )
            loader = torch.utils.data.DataLoader(dataset, 4, num_workers=2, persistent_workers=True)
            return [epoch(loader, kill_at if number == 2 else None) for number in range(4)]
        print("RESULT", [run(None), run(40)])
    """
    (undisturbed, disturbed), [(outcome, _)] = trained(body)
    assert disturbed == undisturbed and undisturbed[2] != undisturbed[3] and outcome == "verified"


HUGGING_FACE = """
    def run(kill_at):
        loader = torch.utils.data.DataLoader(hugging_face()%s, 4, num_workers=2, persistent_workers=True)
        return [epoch(loader), epoch(loader, kill_at), epoch(loader)]
    print("RESULT", [run(None), run(70)])
"""


@pytest.mark.parametrize("shuffle", ["", ".shuffle(seed=0, buffer_size=20)"])
def test_hugging_face_streams_come_back_exactly(shuffle):
    as_if_late = """
    from steadyloader.engine.faults.streams import attempts
    attempts._SECONDS_TO_REPEAT = 0
    """
    (undisturbed, disturbed), [(outcome, account)] = trained(as_if_late + HUGGING_FACE % shuffle)
    assert disturbed == undisturbed and outcome == "verified" and "state_dict" in account


ONE_SHARD_AT_A_TIME = ".shuffle(seed=0, buffer_size=20, max_buffer_input_shards=1)"


def test_a_hugging_face_shuffle_without_threads_comes_back_from_a_standby():
    (undisturbed, disturbed), [(outcome, account)] = trained(
        HUGGING_FACE % ONE_SHARD_AT_A_TIME, "--stream-standby"
    )
    assert disturbed == undisturbed and outcome == "verified" and "standby" in account


DAMAGED = """
    import webdataset
    write_shards(damaged=int(os.environ.get("DAMAGED", 250)))
    dataset = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=False)%s.decode().to_tuple("cls")
    epoch(torch.utils.data.DataLoader(dataset, 4, num_workers=2))
"""


CRASHES = ".map_dict(cls=lambda text: __import__('ctypes').string_at(0) if text == b'junk' else text)"


@pytest.mark.parametrize("stages", [".shuffle(20)", CRASHES], ids=["raises", "crashes"])
def test_scan_names_the_shard_and_key_of_a_bad_item(stages):
    status, output = job(DAMAGED % stages, "scan")
    assert status == 1 and "shard shard-2.tar, key item250" in output


@pytest.mark.parametrize(("shuffle", "expected"), [("", 0), (".shuffle(20)", 2)])
def test_replay_says_that_the_sample_loads_only_if_it_is_the_same(monkeypatch, shuffle, expected):
    status, output = job(DAMAGED % shuffle, "run")
    assert status == 1 and "handler=" in output
    monkeypatch.setenv("DAMAGED", "-1")
    status, output = job(DAMAGED % shuffle, "replay", "steadyloader-reports")
    assert status == expected and ("the sample loads" in output) == (expected == 0), output
