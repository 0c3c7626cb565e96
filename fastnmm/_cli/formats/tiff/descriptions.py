"""Bringing a page's description up to date, where it repeats something that has changed."""

import json
import re
from xml.sax.saxutils import escape

from fastnmm._cli.formats.tiff.reduced import Change

OME_TYPES = {
    "int8": b"int8",
    "int16": b"int16",
    "int32": b"int32",
    "uint8": b"uint8",
    "uint16": b"uint16",
    "uint32": b"uint32",
    "float32": b"float",
    "float64": b"double",
}
OME_PIXELS = re.compile(rb"<(?:\w+:)?Pixels\s[^>]*>")


def renamed(description: bytes, old_name: str, new_name: str) -> bytes:
    """OME-XML names the file that holds each plane. A reader would fetch the noisy ones from there."""
    old, new = (
        b'FileName="%s"' % escape(name, {'"': "&quot;"}).encode(errors="replace") for name in (old_name, new_name)
    )
    return description.replace(old, new)


def retyped(description: bytes, changes: list[Change]) -> bytes:
    """OME-XML gives the type of each image. Images that had one type must still have one."""
    new_types = {
        OME_TYPES.get(change.pixels.dtype.name): change.coding
        for change in changes
        if change.coding.dtype != change.pixels.dtype or change.coding.bits != change.pixels.bits
    }

    def with_new_type(element: re.Match[bytes]) -> bytes:
        old = re.search(rb"""(\sType=["'])(\w+)""", element[0])
        coding = old and new_types.get(b"uint8" if old[2] == b"bit" else old[2].lower())
        if not old or not coding:
            return element[0]
        text = element[0].replace(old[0], old[1] + OME_TYPES[coding.dtype.name])
        return re.sub(rb"""(\sSignificantBits=["'])\d+""", rb"\g<1>%d" % coding.depth, text)

    return OME_PIXELS.sub(with_new_type, description)


def reshaped(description: bytes, change: Change) -> bytes:
    """tifffile's own description gives the shape of the array, which gains an axis when a palette becomes colours."""
    page = change.page
    if change.pixels.shape == page.shape or not description.startswith(b'{"') or not page.is_shaped:
        return description
    fields = json.loads(description.rstrip(b"\0"))
    leading = len(fields["shape"]) - len(page.shape)
    fields["shape"] = [*fields["shape"][:leading], *change.pixels.shape]
    if "axes" in fields:
        fields["axes"] = fields["axes"][:leading] + change.pixels.axes
    return json.dumps(fields).encode() + b"\0"
