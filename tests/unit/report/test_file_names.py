import pytest

from steadyloader.report.file_names import is_a_file_name


@pytest.mark.parametrize(
    "text",
    [
        "7.JPG",
        "/data/写真/a-1.nii.gz",
        "../day=3/part.parquet",
        "s3://bucket/a.tar",
        "http://host:80/a/b.png",
    ],
)
def test_paths_and_plain_urls(text):
    assert is_a_file_name(text)


@pytest.mark.parametrize(
    "text",
    ["", "jane.doe", "jane@host.org", "decrypt hunter2 a.jpg", "/bin/get -u me:pw a.jpg", "wJal/K7MD+bPx",
     "https://me:pw@host/a.jpg", "https://host/a.jpg?sig=b.jpg", "https://host/hooks/T0/B0", "a.jpg\n",
     "pipe:cat/a.tar"],
)  # fmt: skip
def test_anything_else(text):
    assert not is_a_file_name(text)
