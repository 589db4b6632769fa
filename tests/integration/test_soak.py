import re
import sys

import pytest
from support import ROOT, finish, start

pytestmark = pytest.mark.slow


@pytest.mark.timeout(400)
def test_a_short_soak():
    soak = ROOT / "tools/soak/soak.py"
    status, output = finish(
        start([sys.executable, soak, "--faults=20", "--trainers=10", "--jobs=20", "--no-spawn"]), 380
    )
    assert status == 0, output
    assert int(re.search(r"(\d+) faults in \d+ epochs, each equal to torch's or", output)[1]) >= 20
    assert "10 trainers killed, with no orphan" in output
