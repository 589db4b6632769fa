import pytest

from steadyloader.commands.profile.recording import LoaderRecording
from steadyloader.commands.profile.times import Times


@pytest.mark.parametrize(("autoscale", "seen", "expected"), [(False, 1, 2), (True, 5, 5), (True, 0, 2)])
def test_only_autoscale_goes_by_the_workers_that_were_seen(autoscale, seen, expected):
    """A look at a short epoch can find that some have already left."""
    record = LoaderRecording(1, {"num_workers": 2, "autoscale": autoscale}, most_workers=seen)
    assert Times(record, now=0, cores=2).workers == expected
