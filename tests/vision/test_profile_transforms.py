import json

import pytest
from support import command, write_script

PIPELINES = {
    "torchvision": "from torchvision import transforms as T\n"
    "    compose = T.Compose([T.ToPILImage(), T.RandomHorizontalFlip(), T.GaussianBlur(31), T.ToTensor()])",
    "v2": "from torchvision.transforms import v2 as T\n"
    "    compose = T.Compose([T.ToImage(), T.RandomHorizontalFlip(), T.GaussianBlur(31), T.CenterCrop(64)])",
    "albumentations": "import albumentations as A\n"
    "    compose = A.Compose([A.HorizontalFlip(), A.OneOf([A.MedianBlur((15, 15))], p=1), A.ToGray()])",
}
SCRIPT = """
    import numpy, torch
    PIPELINE
    IMAGE = numpy.random.randint(0, 255, (300, 300, 3), "u1")
    class Pictures:
        def __init__(self): self.transform, self.image = compose, IMAGE
        def __len__(self): return 10_000
        def __getitem__(self, i):
            return self.transform(image=self.image) if "A" in globals() else self.transform(self.image)
    for batch in torch.utils.data.DataLoader(Pictures(), 4, num_workers=2): pass
"""


@pytest.mark.parametrize("library", PIPELINES)
def test_the_costliest_transform_of_a_compose_is_named(library):
    script = write_script(SCRIPT.replace("PIPELINE", PIPELINES[library]))
    _, output, _ = command("profile", "--json", "--seconds=4", script, env={"NO_ALBUMENTATIONS_UPDATE": "1"})
    (loader,) = json.loads(output)["loaders"]
    assert loader["transforms"][0]["name"] == (
        "MedianBlur" if library == "albumentations" else "GaussianBlur"
    )
    assert loader["bottleneck"] in ("cpu", "starved")  # the latter on a busy machine
    assert loader["lines"][0]["function"] == "__getitem__"
