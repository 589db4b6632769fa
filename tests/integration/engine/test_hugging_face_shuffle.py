"""A shuffled Hugging Face stream comes back exactly, without its epoch being read again."""

import sys
import textwrap

from support import OFFLINE, needs, run, write_script

pytestmark = needs("datasets")

PRELUDE = """
import itertools, json, logging, os, pickle, random, time, datasets, steadyloader, torch
from datasets.distributed import split_dataset_by_node
from steadyloader import DataLoader, StatefulDataLoader
from steadyloader.engine.faults.streams import attempts
from support import Times

attempts._SECONDS_TO_REPEAT = 0  # as if the epoch were too long to read again
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
warnings = []
logging.getLogger("steadyloader").addFilter(lambda record: warnings.append(record.getMessage()))

def write_shards(rows=400, first=0):
    for shard in range(8):
        with open(f"{shard}.jsonl", "w") as file:
            file.writelines(json.dumps({"id": first + rows * shard + n}) + "\\n" for n in range(rows))

def stream():
    return datasets.load_dataset("json", data_files="?.jsonl", streaming=True, split="train")

def numbers(batches):
    return [number for batch in batches for number in batch["id"].tolist()]

def killed_at(step, loader):
    seen = numbers(itertools.islice(batches := iter(loader), step))
    batches._workers[0].kill()
    return seen + numbers(batches)

def through_a_file(state):
    torch.save(state, "state.pt")
    return torch.load("state.pt", weights_only=True)

def resumed_at(steps, build):
    seen, loader, incidents = [], build(), []
    for count in steps:
        seen += numbers(itertools.islice(loader, count))
        incidents += loader.incidents
        state = through_a_file(loader.state_dict())
        (loader := build()).load_state_dict(state)
    return seen + numbers(loader), incidents + list(loader.incidents)

def accounts(loader):
    return [(each.evidence["recovery"], each.evidence["recovery_note"]) for each in loader.incidents]

write_shards()
"""


def passes(body):
    script = write_script(PRELUDE + textwrap.dedent(body))
    environment = OFFLINE | {"HF_HOME": "hf", "HF_HUB_DISABLE_TELEMETRY": "1"}
    status, output = run([sys.executable, script], env=environment)
    assert status == 0, output
    return output


PIPELINES = """
    def plain():
        return stream().shuffle(seed=1, buffer_size=30)

    def mapped_and_filtered():
        def add_the_first(rows):
            return {"id": [number + rows["id"][0] for number in rows["id"]]}
        return plain().filter(lambda row: row["id"] % 5).map(add_the_first, batched=True, batch_size=7)

    def in_a_later_epoch_of_one_rank():
        rows = split_dataset_by_node(plain().with_format("torch"), rank=1, world_size=2)
        rows.set_epoch(3)
        return rows

    def shuffled_twice():
        rows = stream().map(lambda row: row).shuffle(seed=2, buffer_size=9, max_buffer_input_shards=1)
        return rows.shuffle(seed=3, buffer_size=20, max_buffer_input_shards=1)

    class Wrapped(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = plain()
        def __iter__(self):
            yield from self.rows
        def state_dict(self):
            return {"rows": self.rows.state_dict()}
        def load_state_dict(self, state):
            self.rows.load_state_dict(state["rows"])

    pipelines = [plain, mapped_and_filtered, in_a_later_epoch_of_one_rank, shuffled_twice, Wrapped]
"""


def test_each_pipeline_comes_back_after_a_workers_death():
    passes(
        PIPELINES
        + """
    for pipeline in pipelines:
        expected = numbers(torch.utils.data.DataLoader(pipeline(), 16, num_workers=2))
        loader = DataLoader(pipeline(), 16, num_workers=2)
        assert killed_at(80, loader) == expected, pipeline
        [(outcome, account)] = accounts(loader)
        assert outcome == "verified" and "state_dict" in account, (pipeline, account)
    """
    )


def test_each_pipeline_resumes_twice_with_and_without_workers():
    passes(
        PIPELINES
        + """
    for workers, pipeline in itertools.product((2, 0), pipelines):
        expected = numbers(torch.utils.data.DataLoader(pipeline(), 16, num_workers=workers))
        seen, incidents = resumed_at(
            [70, 11], lambda: StatefulDataLoader(pipeline(), 16, num_workers=workers)
        )
        assert seen == expected and not incidents, (pipeline, workers, incidents)
    """
    )


def test_a_resume_in_a_new_process_reads_only_a_few_buffers_again():
    body = """
        write_shards(rows=1000)
        loads = Times(None, 0)
        rows = stream().map(lambda row: loads() or {}).shuffle(seed=1, buffer_size=20)
        loader = StatefulDataLoader(rows, 50, num_workers=2, snapshot_every_n_steps=1)
        if os.path.exists("state.pt"):
            state, rest = torch.load("state.pt", weights_only=True)
            loads.path.write_bytes(b"")
            loader.load_state_dict(state)
            assert numbers(loader) == rest and not loader.incidents
            assert len(rest) <= loads.path.stat().st_size < len(rest) + 1500
        else:
            list(itertools.islice(batches := iter(loader), 140))
            torch.save([loader.state_dict(), numbers(batches)], "state.pt")
    """
    passes(body)
    passes(body)


@needs("torchdata")
def test_the_datasets_own_state_and_torchdatas_stay_the_librarys():
    passes("""
        def own_state_after(kind):
            rows = stream().shuffle(seed=1, buffer_size=30)
            list(itertools.islice(kind(rows, 16), 40))
            return rows.state_dict()

        assert own_state_after(torch.utils.data.DataLoader) == own_state_after(StatefulDataLoader)

        from torchdata import stateful_dataloader
        steadyloader.install()
        def build():
            rows = stream().shuffle(seed=1, buffer_size=30)
            return stateful_dataloader.StatefulDataLoader(rows, 16, num_workers=2)

        assert killed_at(150, loader := build()) == numbers(build())
        assert any("state_dict" in warning for warning in warnings), warnings
        list(itertools.islice(loader, 40))
        state = loader.state_dict()
        assert b"steadyloader_shuffle" not in pickle.dumps(state | {"steadyloader": None})
        (again := build()).load_state_dict(state)
        assert numbers(again) == numbers(build())[40 * 16 :]
    """)


def test_a_buffer_that_is_rebuilt_from_other_rows_is_not_called_exact():
    passes("""
        def build():
            rows = stream().shuffle(seed=1, buffer_size=200).map(lambda row: {"id": 0})
            return StatefulDataLoader(rows, 16, num_workers=1, snapshot_every_n_steps=1)

        list(itertools.islice(first := build(), 150))
        state = first.state_dict()
        state["rank_0"][0]["workers"][0]["stream"]["seconds"] = 1000
        write_shards(first=10_000)
        (second := build()).load_state_dict(state)
        assert len(list(second)) == 50
        assert [each.cause for each in second.incidents] == ["resume-differs"]
    """)


def test_persistent_workers_go_on_into_later_epochs():
    passes("""
        def build(kind):
            rows = stream().shuffle(seed=1, buffer_size=30).with_format("torch")
            return kind(rows, 16, num_workers=2, persistent_workers=True)

        def in_epoch(number, loader):
            loader.dataset.set_epoch(number)
            return loader

        plain = build(torch.utils.data.DataLoader)
        expected = [numbers(in_epoch(number, plain)) for number in (0, 1, 1, 2)]
        first, second = build(StatefulDataLoader), build(StatefulDataLoader)
        seen = [killed_at(150, first), numbers(itertools.islice(in_epoch(1, first), 150))]
        second.load_state_dict(through_a_file(first.state_dict()))
        seen[1] += numbers(in_epoch(1, second))
        seen += [numbers(in_epoch(number, second)) for number in (1, 2)]
        assert seen == expected and expected[0] != expected[1] and not second.incidents
    """)


def test_the_warning_names_the_change_that_works():
    passes("""
        def slow(row):
            time.sleep(0.002)
            return row

        def warned(rows, limit=0.5):
            warnings.clear()
            loader = DataLoader(rows, 8, num_workers=1, max_recovery_time=limit)
            list(itertools.islice(loader, 50))
            return [warning for warning in warnings if "cannot be brought back" in warning]

        def draw(row):
            return {"noise": random.random()}

        assert not warned(stream().shuffle(seed=1, buffer_size=4).map(draw).map(slow).map(slow).map(slow), 2)

        [warning] = warned(stream().map(draw).shuffle(seed=1, buffer_size=20).map(slow))
        assert "Move that step after shuffle()" in warning and "max_buffer_input_shards=1" in warning

        [warning] = warned(stream().map(slow).shuffle(seed=1, buffer_size=300, max_buffer_input_shards=1))
        assert "to rebuild" in warning

        # A version of the library that shuffles in another way.
        def in_blocks(self):
            rows = iter(self.ex_iterable)
            while block := list(itertools.islice(rows, self.buffer_size)):
                yield from reversed(block)

        datasets.iterable_dataset.BufferShuffledExamplesIterable.__iter__ = in_blocks
        rows = stream().shuffle(seed=1, buffer_size=20).map(slow)
        [warning] = warned(rows)
        assert "Use datasets 5.2" in warning and "max_buffer_input_shards=1" in warning
        rows = stream().shuffle(seed=1, buffer_size=20)
        loader = DataLoader(rows, 16, num_workers=2)
        assert killed_at(80, loader) == numbers(torch.utils.data.DataLoader(rows, 16, num_workers=2))
        assert "start of the epoch" in accounts(loader)[0][1]
    """)
