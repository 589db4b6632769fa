"""For the scripts that the tests start: collecting a big library's objects is two fifths of a short run."""

import gc
import os
import sys

LIBRARIES = (
    "torch", "torch._dynamo", "torchvision", "lightning", "transformers", "transformers.trainer",
    "accelerate", "datasets", "monai", "torch_geometric",
)  # fmt: skip


def freeze_while_importing(phase, info):
    for name in LIBRARIES:
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            gc.freeze()


gc.callbacks.append(freeze_while_importing)

if os.environ.get("HIDE_LINUX"):
    import not_linux

    not_linux.hide()
