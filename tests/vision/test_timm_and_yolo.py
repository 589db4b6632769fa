"""timm's and ultralytics' own datasets and loaders, offline, over pictures with planted damage."""

import os
from pathlib import Path

import numpy as np
from PIL import Image
from support import reports, run_script, scanned_quietly

OFFLINE = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": "."}


def pictures(folder, count):
    Path(folder).mkdir(parents=True)
    noise = np.random.default_rng(0)
    for index in range(count):
        Image.fromarray(noise.integers(0, 255, (96, 96, 3), np.uint8)).save(f"{folder}/{index:03}.jpg")


TIMM = """
    import timm.data, torch

    dataset = timm.data.create_dataset("", "pictures")
    mixup = timm.data.FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=2)
    loader = timm.data.create_loader(
        dataset, (3, 32, 32), 8, is_training=True, num_workers=2, collate_fn=mixup, device=torch.device("cpu")
    )
    print([sum(len(images) for images, _ in loader) for _ in range(3)])
"""


def test_timm_with_mixup():
    for label in "ab":
        pictures(f"pictures/{label}", 32)
    assert scanned_quietly(TIMM, env=OFFLINE)
    os.truncate("pictures/a/003.jpg", 1500)  # an OSError, which timm itself steps over
    damaged = bytearray(Path("pictures/b/007.jpg").read_bytes())
    size_at = damaged.index(b"\xff\xc0") + 5
    damaged[size_at : size_at + 4] = b"\xfa" * 4
    Path("pictures/b/007.jpg").write_bytes(damaged)
    status, output = run_script(TIMM, "--on-bad-sample", "skip", env=OFFLINE)
    assert status == 0 and "[64, 64, 64]" in output, output
    found = {(each["cause"], each["action"], each["sample"]["index"]) for each in reports()}
    assert found == {("bad-sample", "replaced", 39)}
    assert {each["evidence"]["open_files"][0] for each in reports()} == {"pictures/b/007.jpg"}
    status, output = run_script(TIMM, env=OFFLINE)
    assert status == 1 and "pictures/b/007.jpg" in output
    status, output = run_script(TIMM, "--exclude", "steadyloader-reports", env=OFFLINE)
    assert status == 0 and "[64, 64, 64]" in output and "incident" not in output, output


YOLO = """
    import ultralytics
    ultralytics.settings.update(sync=False)
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    settings = get_cfg(overrides={"imgsz": 64, "mosaic": 1.0, "mixup": 0.5})
    dataset = build_yolo_dataset(settings, "set/images", 8, {"names": {0: "thing"}, "channels": 3})
    open("set/images/013.jpg", "w").close()  # after ultralytics has verified its pictures
    loader = build_dataloader(dataset, 8, 2)
    print([sum(len(batch["img"]) for batch in loader) for _ in range(6)])
"""


def test_yolo_with_mosaic_and_mixup():
    pictures("set/images", 64)
    Path("set/labels").mkdir()
    for index in range(64):
        Path(f"set/labels/{index:03}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    assert scanned_quietly(YOLO.replace('open("set/images/013.jpg", "w").close()', ""), env=OFFLINE)
    status, output = run_script(YOLO, "--on-bad-sample", "skip", "--max-bad-samples", "1", env=OFFLINE)
    assert status == 0 and str([63] * 6) in output, output
    found = {(each["action"], each["sample"] and each["sample"]["index"]) for each in reports()}
    assert found == {("skipped", 13), ("retried", None)}
    assert all("013.jpg" in str(each["evidence"]) for each in reports())
