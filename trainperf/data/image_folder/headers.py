"""Find an image's size and kind, and whether the file is complete, without decoding it where that is possible."""

import io
import os
import struct
import warnings
from typing import IO, Any

from trainperf._utils.optional import ExifTags, Image
from trainperf.data.image_folder.decode import MAX_PIXELS, ImageKind, kind_of, to_rgb

Header = tuple[int, int, int]  # height and width after EXIF rotation, and the ImageKind
_JPEG_END = b"\xff\xd9"
# These chunks may rotate a PNG, or add transparency or frames. Pillow reads some only after it has decoded the pixels.
_SPECIAL_PNG_CHUNKS = (b"eXIf", b"tRNS", b"acTL", b"iTXt", b"zTXt")


def read_header(path: bytes) -> Header:
    try:
        return _read_header(path)
    except Exception:  # image plugins raise all sorts
        return 0, 0, ImageKind.UNREADABLE


def why_unreadable(path: bytes) -> str:
    try:
        _read_header(path)
    except Image.UnidentifiedImageError:
        return "not an image" if os.path.getsize(path) else "empty"
    except Image.DecompressionBombError:
        return f"over the limit of {MAX_PIXELS:,} pixels"
    except Exception as error:
        return getattr(error, "strerror", None) or str(error)
    return "changed while it was being read"


def _read_header(path: bytes) -> Header:
    # Without O_NONBLOCK, opening a named pipe would hang.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file, warnings.catch_warnings(action="ignore"):
        image = Image.open(file)
        if image.height * image.width > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format in ("JPEG", "MPO") and (header := _jpeg_header(image, file)):
            return header
        if image.format == "PNG" and _is_plain_png(image, file):
            return image.height, image.width, ImageKind.PNG
        kind = kind_of(image)
        height, width, _ = to_rgb(image, kind).shape
        return height, width, kind


def _jpeg_header(image: Any, file: IO[bytes]) -> Header | None:
    """None for a JPEG that only Pillow is to decode."""
    exif = Image.Exif()  # `getexif` would also read XMP's orientation, which DALI does not apply
    try:
        exif.load(image.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):
        return None
    if image.mode not in ("RGB", "L") or orientation not in range(1, 9):
        return None
    start_of_pixels = file.tell()
    file.seek(-len(_JPEG_END), os.SEEK_END)
    if file.read() != _JPEG_END:  # truncated, or only followed by a camera's trailer
        image.load()
        file.seek(start_of_pixels)
        if _JPEG_END not in file.read():
            return None
    height, width = (image.width, image.height) if orientation >= 5 else (image.height, image.width)
    return height, width, ImageKind.JPEG if orientation == 1 else ImageKind.ROTATED_JPEG


def _is_plain_png(image: Any, file: IO[bytes]) -> bool:
    """Whether it has 8-bit RGB or grey pixels and nothing special. Raises if a checksum is wrong."""
    if image.tile[0][3] not in ("RGB", "L"):  # the mode in the file
        return False
    file.seek(0)
    data = file.read()
    try:
        Image.open(io.BytesIO(data)).verify()
    except (OSError, SyntaxError):
        raise OSError("damaged or cut short") from None
    return not any(chunk in data for chunk in _SPECIAL_PNG_CHUNKS)
