"""What a sample holds, as a person would look at it: pictures, text, and the shape and range of the rest."""

from __future__ import annotations

import base64
import itertools
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from ....system.signal_handlers import suppress_faults
from ...unusual.measures import as_array, fields_of, is_a_picture, kind_of, path_to, range_of

_MAX_FIELDS, _MAX_DEPTH = 24, 4
_ITEMS_SHOWN, _VALUES_SHOWN, _CHARACTERS_SHOWN = 3, 8, 1000
_SMALLEST_SIDE, _THUMBNAIL_SIDE = 8, 128
_NOT_FINITE = (255, 0, 255)

View = dict[str, str]
"""A field's `path` and `outline`, and perhaps its `text`, or its `picture` as a PNG file in Base64."""


def views_of(sample: Any, tokenizer: Any = None, with_pictures: bool = True) -> list[View]:
    """Describe each field of a sample. With a tokenizer, `input_ids` are shown as text."""
    views = []
    for path, value in itertools.islice(_fields("batch", sample, 0), _MAX_FIELDS):
        view = {"path": path, "outline": type(value).__name__}
        views.append(view)
        with suppress_faults():  # the user's objects may raise anything when examined
            view["outline"] = _outline_of(value)
            if isinstance(value, str):
                view["text"] = _shortened(value)
            elif tokenizer is not None and path.endswith("['input_ids']"):
                view["text"] = _shortened(tokenizer.decode(value[:_CHARACTERS_SHOWN]))
            elif with_pictures and (pixels := _pixels_of(value)) is not None:
                view["picture"] = base64.b64encode(_as_png(pixels)).decode()
    return views


def outline_lines(sample: Any) -> list[str]:
    return [f"{view['path']}: {view['outline']}" for view in views_of(sample, with_pictures=False)]


def _fields(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    members = None
    with suppress_faults():
        members = fields_of(value, depth) if depth < _MAX_DEPTH else None
    if members:
        for key, member in members.items():
            yield from _fields(path_to(path, key), member, depth + 1)
        return
    yield path, value
    if isinstance(value, list | tuple) and not _is_a_row(value) and depth < _MAX_DEPTH:
        for place, item in enumerate(value[:_ITEMS_SHOWN]):
            yield from _fields(path_to(path, place), item, depth + 1)


def _is_a_row(value: list[Any] | tuple[Any, ...]) -> bool:
    return bool(value) and {int, float}.issuperset(map(type, value))


def _outline_of(value: Any) -> str:
    if value is None or isinstance(value, int | float):
        return _numbers([value])
    if isinstance(value, str | bytes):
        return f"{len(value):,} {'characters' if isinstance(value, str) else 'bytes'}"
    if is_a_picture(value):
        return f"{value.mode} picture of {value.width} x {value.height}"
    if isinstance(value, list | tuple):
        if not _is_a_row(value):
            return f"{len(value):,} items"
        if len(value) <= _VALUES_SHOWN:
            return f"[{_numbers(value)}]"
        return f"{len(value):,} numbers, from {_numbers([min(value), max(value)], ' to ')}"
    if (array := as_array(value)) is None:
        return type(value).__name__
    kind, size = str(array.dtype).removeprefix("torch."), math.prod(array.shape)
    if not (size and kind_of(array)):
        return f"{kind} {list(array.shape)}"
    if not array.shape:
        return _numbers([array.item()])
    if size <= _VALUES_SHOWN:
        return f"{kind} {list(array.shape)}: {_numbers(array.reshape(-1).tolist())}"
    low, high = range_of(array)
    return f"{kind} {list(array.shape)}, " + (
        "with a NaN" if math.isnan(low) else f"from {_numbers([low, high], ' to ')}"
    )


def _numbers(values: Any, between: str = ", ") -> str:
    return between.join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else text[:_CHARACTERS_SHOWN] + " ..."


def _pixels_of(value: Any) -> torch.Tensor | None:
    """Return a thumbnail's bytes as height, width and RGB, or None if the value is no picture."""
    if is_a_picture(value):
        small = value.convert("RGB")
        small.thumbnail((_THUMBNAIL_SIDE,) * 2)
        flat = torch.frombuffer(bytearray(small.tobytes()), dtype=torch.uint8)
        return flat.view(small.height, small.width, 3)
    array = as_array(value)
    if array is None or len(array.shape) not in (2, 3) or not kind_of(array):
        return None
    is_in_bytes = str(array.dtype).endswith("uint8")
    planes = (
        array.detach().cpu().float() if isinstance(array, torch.Tensor) else torch.tensor(array.astype("f4"))
    )
    if planes.dim() == 2:
        planes = planes[None]
    elif len(planes) not in (1, 3, 4):
        planes = planes.permute(2, 0, 1)
    if len(planes) not in (1, 3, 4) or min(planes.shape[1:]) < _SMALLEST_SIDE:
        return None
    is_mask = len(planes) == 1 and planes.max() < 64
    return _thumbnail(planes[:3].expand(3, -1, -1), is_stretched=bool(is_mask) or not is_in_bytes)


def _thumbnail(planes: torch.Tensor, is_stretched: bool) -> torch.Tensor:
    """Shrink RGB planes. Normalised values are stretched to 0 to 255, and what is not finite is marked."""
    is_finite = planes.isfinite()
    if is_stretched and is_finite.any():
        low, high = planes[is_finite].aminmax()
        if low >= 0 and 0.5 < high <= 1:  # as `ToTensor` gives them
            low, high = torch.tensor([0.0, 1.0])
        planes = (planes - low) / (high - low).clamp(min=1e-30) * 255
    step = math.ceil(max(planes.shape[1:]) / _THUMBNAIL_SIDE)
    pixels = torch.nn.functional.avg_pool2d(planes.nan_to_num(0, 0, 0), step, ceil_mode=True)
    marks = torch.nn.functional.max_pool2d((~is_finite).float(), step, ceil_mode=True).amax(0) > 0
    pixels = pixels.round().to(torch.uint8).permute(1, 2, 0)
    pixels[marks] = torch.tensor(_NOT_FINITE, dtype=torch.uint8)
    return pixels


def _as_png(pixels: torch.Tensor) -> bytes:
    """Write a PNG file. A job that has pictures as tensors need not have an imaging library."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = pixels.shape
    rows = b"".join(bytes([0, *row]) for row in pixels.reshape(height, -1).tolist())
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
