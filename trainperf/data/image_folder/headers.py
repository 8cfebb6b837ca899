"""Find an image's upright size, and whether it is whole, reading as little of it as possible."""

import os
import struct
import warnings
import zlib

from PIL import Image

from trainperf.data.image_folder.decode import MAX_PIXELS, Kind, kind_of, to_rgb

Header = tuple[int, int, int]  # height, width, Kind
_HEAD = 4096
_ORIENTATION = 0x0112
_JPEG_END = b"\xff\xd9"


def probe(path: bytes) -> Header:
    try:
        return _probe(path)
    except Exception:  # image plugins raise all sorts
        return 0, 0, Kind.UNREADABLE


def why_unreadable(path: bytes) -> str:
    try:
        _probe(path)
    except Image.UnidentifiedImageError:
        return "not an image" if os.path.getsize(path) else "empty"
    except Image.DecompressionBombError:
        return f"over the limit of {MAX_PIXELS:,} pixels"
    except Exception as error:
        return getattr(error, "strerror", None) or str(error)
    return "changed while it was being read"


def _probe(path: bytes) -> Header:
    # Pillow takes 30 s for a million headers, so the two usual formats are read here.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        head = os.read(fd, _HEAD)
        header = None
        if head[:2] == b"\xff\xd8":
            header = _jpeg(fd, head, path)
        elif head[1:4] == b"PNG":
            header = _png(fd, head)
    finally:
        os.close(fd)
    return header or _decode_fully(path)


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Image.DecompressionBombError


def _decode_fully(path: bytes) -> Header:
    with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
        _check_size(image.height, image.width)
        kind = kind_of(image)
        height, width, _ = to_rgb(image, kind).shape
    return height, width, kind


def _jpeg(fd: int, head: bytes, path: bytes) -> Header | None:
    at, orientation = 2, 1
    while True:
        segment = head[at : at + 10] if at + 10 <= len(head) else os.pread(fd, 10, at)
        if len(segment) < 10 or segment[0] != 0xFF or segment[1] in (0xFF, 0xDA):
            return None
        marker, length = segment[1], segment[2] << 8 | segment[3]
        if marker in (0xC0, 0xC1, 0xC2):
            break
        if marker == 0xE1 and segment[4:8] == b"Exif":
            exif = Image.Exif()
            with warnings.catch_warnings(action="ignore"):
                try:
                    exif.load(os.pread(fd, length - 2, at + 4))
                    orientation = exif.get(_ORIENTATION, 1)
                except (SyntaxError, struct.error):
                    return None
        at += 2 + length
    bits, height, width, channels = struct.unpack_from(">BHHB", segment, 4)
    _check_size(height, width)
    if bits != 8 or channels not in (1, 3) or 0 in (height, width) or orientation not in range(1, 9):
        return None
    size = len(head) if len(head) < _HEAD else os.lseek(fd, 0, os.SEEK_END)
    if (head[-2:] if size < _HEAD else os.pread(fd, 2, size - 2)) != _JPEG_END:
        _decode_fully(path)  # cut short, or only followed by a camera's trailer
        if _JPEG_END not in os.pread(fd, size, at):
            return None
    if orientation == 1:
        return height, width, Kind.JPEG
    return (width, height, Kind.TURNED_JPEG) if orientation >= 5 else (height, width, Kind.TURNED_JPEG)


def _png(fd: int, head: bytes) -> Header | None:
    if len(head) < 26:
        return None
    width, height, bits, colour = struct.unpack_from(">IIBB", head, 16)
    _check_size(height, width)
    if bits != 8 or colour not in (0, 2):
        return None
    data = memoryview(head if len(head) < _HEAD else os.pread(fd, os.lseek(fd, 0, os.SEEK_END), 0))
    at = 8
    while at + 12 <= len(data):
        end = at + 8 + int.from_bytes(data[at : at + 4])
        name = bytes(data[at + 4 : at + 8])
        if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise OSError("damaged or cut short")
        if name in (b"eXIf", b"tRNS", b"acTL", b"iTXt", b"zTXt"):  # may turn it, or add alpha or frames
            return None
        if name == b"IEND":
            return height, width, Kind.PNG
        at = end + 4
    return None
