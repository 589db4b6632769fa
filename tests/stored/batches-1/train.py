"""The job whose record and report are beside it. It ran with `--record`, and failed at its batch 71."""

import json
import random
import sys

import numpy as np
import torch


class Drawn:
    def __len__(self):
        return 140

    def __getitem__(self, index):
        return torch.tensor([index, torch.randint(1000, ()), random.getrandbits(9), np.random.randint(1000)])


seen = []
loader = torch.utils.data.DataLoader(Drawn(), 2, shuffle=True, num_workers=2, multiprocessing_context="fork")
for _ in range(2):
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 72:
            print(json.dumps(seen[68:]))
            sys.exit(1)
