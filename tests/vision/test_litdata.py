"""litdata's StreamingDataLoader, which needs torchvision."""

from support import OFFLINE, reports, run_script, scanned_quietly

SCRIPT = """
    import itertools, os, litdata, torch
    from litdata.streaming import Cache
    from support import Times, segfault

    cache = Cache("data", chunk_size=10)
    for number in range(120):
        cache[number] = number
    cache.done()
    cache.merge()

    class Numbers(litdata.StreamingDataset):
        fault = int

        def __getitem__(self, index):
            if (number := super().__getitem__(index)) == 57:
                self.fault()
            return number

    def build(is_ours, fault=int):
        os.environ["STEADYLOADER_DISABLE"] = str(int(not is_ours))
        dataset = Numbers("data", shuffle=True)
        dataset.fault = fault
        return litdata.StreamingDataLoader(dataset, batch_size=4, num_workers=2)

    def numbers(batches):
        return [batch.tolist() for batch in batches]

    theirs, ours = build(False), None
    whole = [numbers(theirs), numbers(theirs)]
    ours = build(True, Times(segfault))
    assert [numbers(ours), numbers(ours)] == whole and len(whole[0]) == 30

    for we_save, we_load in ((True, False), (False, True), (True, True)):
        first = build(we_save)
        numbers(itertools.islice(first, 7))
        second = build(we_load, Times(segfault) if we_save and we_load else int)
        second.load_state_dict(first.state_dict())
        assert [numbers(second), numbers(second)] == [whole[0][7:], whole[1]], (we_save, we_load)
"""


def test_the_same_order_through_a_crash_and_checkpoints_that_open_both_ways():
    status, output = run_script(SCRIPT, env=OFFLINE | {"LITDATA_DISABLE_VERSION_CHECK": "1"})
    assert status == 0 and "cannot protect" not in output, output
    assert {(report["action"], report["evidence"]["recovery"]) for report in reports()} == {
        ("retried", "verified")
    }


def test_a_scan_is_quiet():
    script = SCRIPT.partition("theirs, ours =")[0] + "next(iter(build(True)))"
    assert scanned_quietly(script, env={"LITDATA_DISABLE_VERSION_CHECK": "1"})
