"""Tell from a string alone that it is wholly the name of a data file."""

from __future__ import annotations

import re

_EXTENSIONS = """
    avif bmp cr2 dcm dng exr gif hdr heic ico j2k jfif jp2 jpeg jpg jxl mha mhd mrxs ndpi nef nii nrrd pbm pfm
    pgm png ppm psd raw svg svs tga tif tiff webp
    3gp aac aif aiff amr avi flac flo flv m4a m4v mid midi mkv mov mp3 mp4 mpeg mpg ogg opus sph wav webm wma
    wmv
    conll csv docx htm html json jsonl label md ndjson pdf srt toml tsv txt vtt xls xlsx xml yaml yml
    arrow avro bin ckpt dat db feather h5 hdf hdf5 idx joblib lance lmdb mat mdb mds msgpack nc npy npz orc
    parquet pickle pkl pt pth rec safetensors sqlite tfrec tfrecord tfrecords zarr
    bam cif edf fa fasta fastq fits geojson glb grib grib2 h5ad las laz mol2 obj off pcd pdb ply sdf shp stl
    vcf vtk xyz
    7z bz2 gz lz4 tar tgz xz zip zst
""".split()  # noqa: SIM905
# Without spaces, quotes, `:`, `@`, `?` and the like, it is no command or sentence, and has no credentials.
_FILE_NAME = re.compile(
    r"(?:[a-z][a-z0-9+]*://[\w.-]*(?::\d+)?/)?"
    r"(?:[\w./~%+=()-]*/)?"
    rf"[\w.~%+()-]+\.(?i:{'|'.join(_EXTENSIONS)})"
)


def is_a_file_name(text: str) -> bool:
    """Say whether the text is a path or a plain URL that ends in the extension of a kind of data."""
    return len(text) <= 2000 and _FILE_NAME.fullmatch(text) is not None
