"""Which samples stand out, and which do not."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

from steadyloader.commands.unusual.comparison import Comparison
from steadyloader.commands.unusual.measures import measure


def compared(samples):
    comparison = Comparison()
    for start in range(0, len(samples), 128):
        comparison.add(measure(samples[start : start + 128]), range(start, len(samples))[:128])
    return comparison


def unusual(samples):
    return reasons(compared(samples))


def reasons(comparison):
    return {lead.sample: lead.reason for lead in comparison.unusual()}


def with_a_long_tail(rng, count):
    """Healthy samples, each of whose ten fields has a tail or an edge that could mislead."""
    fields = {
        "id": rng.permutation(count),
        "class_of_ten": rng.integers(10, size=count),
        "class_of_many": rng.integers(1000, size=count),
        "zipf": np.minimum(rng.zipf(1.5, count), 5000),
        "objects": rng.poisson(3, count),
        "retries": rng.geometric(0.3, count),
        "is_rare": (rng.random(count) < 0.003).astype(int),
        "price": rng.lognormal(0, 2, count),
        "views": rng.pareto(1, count),
    }
    lengths = rng.lognormal(4, 1, count).astype(int)
    rows = zip(*(values.tolist() for values in fields.values()), strict=True)
    return [
        dict(zip(fields, row, strict=True)) | {"text": "x" * n} for row, n in zip(rows, lengths, strict=True)
    ]


@pytest.mark.parametrize(("count", "sets"), [(200, 100), (768, 40), (30_000, 1)])
def test_of_healthy_samples_with_a_long_tail_no_more_than_one_in_a_thousand_stands_out(count, sets):
    rng = np.random.default_rng(0)
    assert sum(len(unusual(with_a_long_tail(rng, count))) for _ in range(sets)) <= count * sets / 1000


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("class_of_ten", 10, "batch['class_of_ten'] is 10; in 767 others it is 0 to 9"),
        ("class_of_ten", -1, "batch['class_of_ten'] is -1; in 767 others it is 0 to 9"),
        ("class_of_ten", float("nan"), "batch['class_of_ten'] is NaN; in 767 others it is finite"),
        ("id", 7_000_000, "batch['id'] is 7000000; in 767 others it is 0 to 767"),
        ("price", float("nan"), "batch['price'] is NaN; in 767 others it is finite"),
        ("price", -float("inf"), "batch['price'] is infinite; in 767 others it is finite"),
        ("price", -1e7, "batch['price'] reaches a magnitude of 1e+07; in 767 others it reaches"),
        ("text", "x" * 50_000, "batch['text'] has 50000 characters; in 767 others it has"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_planted_value_is_named_among_them(field, value, reason):
    samples = with_a_long_tail(np.random.default_rng(1), 768)
    samples[300][field] = value
    assert unusual(samples)[300].startswith(reason)


def test_the_end_of_a_thousand_classes_needs_more_samples():
    labels = [1000, *np.random.default_rng(2).integers(1000, size=8000).tolist()]
    few = compared(labels[:700])
    assert not list(few.unusual()) and 0 in few.beyond_all_others()
    assert list(unusual(labels)) == [0]
    assert not list(compared(list(range(700))).beyond_all_others())


@dataclasses.dataclass(slots=True)
class Clip:
    sound: object


WRAPPERS = {
    "batch": lambda values: values,
    "batch[0]": lambda values: (values.numpy(), "name"),
    "batch['x']": lambda values: {"x": values.tolist()},
    "batch['x'][...]": lambda values: {"x": [values[:8].bfloat16(), values[8:].bfloat16()]},
    "batch['boxes'][...]['at']": lambda values: {"boxes": [{"at": value} for value in values.tolist()]},
    "batch.sound": lambda values: Clip(values.repeat(1000)),
}


@pytest.mark.parametrize("path", WRAPPERS)
def test_values_are_found_wherever_they_stand(path):
    rows = torch.rand(100, 16, generator=torch.Generator().manual_seed(0)) + 1
    rows[10, 11] = torch.nan
    rows[20] *= 10_000
    found = unusual([WRAPPERS[path](row) for row in rows])
    assert sorted(found) == [10, 20]
    assert found[10].startswith(f"{path} has a NaN") and found[20].startswith(f"{path} reaches")


def test_a_few_with_one_fault_stand_out_together_and_many_do_not():
    labels = [index % 10 for index in range(2000)]
    assert sorted(unusual([*labels, 10, 10, 10])) == [2000, 2001, 2002]
    assert not unusual([*labels, *[10] * 6])  # a rare class


def test_empty_blank_and_huge():
    samples = [
        {"tokens": torch.ones(30 + n % 9), "picture": Image.new("L", (50, 40 + n % 9))} for n in range(99)
    ]
    samples[1]["tokens"], samples[2]["tokens"] = torch.ones(0), torch.zeros(30)
    samples[3]["picture"] = Image.new("L", (1000, 1000))
    assert [reason.partition(";")[0] for _, reason in sorted(unusual(samples).items())] == [
        "batch['tokens'] has 0 values",
        "batch['tokens'] reaches a magnitude of 0",
        "batch['picture'] has 1000000 pixels",
    ]


def test_a_field_that_is_seldom_finite_is_only_noted():
    comparison = compared([torch.tensor([0, -torch.inf if n % 2 else 1]) for n in range(100)])
    assert not list(comparison.unusual())
    assert comparison.common_non_finite() == ["batch has an infinite value in 50 of 100 samples"]


def test_parts_merge_into_the_whole():
    samples = with_a_long_tail(np.random.default_rng(3), 2000)
    samples[5]["class_of_ten"], samples[1500]["price"] = 10, float("nan")
    whole = Comparison()
    for start in (0, 1000):
        whole.merge(compared(samples[start : start + 1000]).as_data(start.__add__))
    assert reasons(whole) == unusual(samples) and {5, 1500} <= unusual(samples).keys()


class Touchy:
    def __getattr__(self, name):
        raise KeyError(name)


def test_what_cannot_be_measured_is_passed_over():
    loop = []
    loop.append(loop)
    odd = [Touchy(), loop, torch.eye(2).to_sparse(), torch.empty(2, device="meta"), np.array([None]), 10**400]
    samples = [{"odd": dict(enumerate(odd)), "x": 1.0} for _ in range(40)]
    samples[4]["x"] = float("nan")
    assert list(unusual(samples)) == [4]
