"""Bringing a page's description up to date, where it repeats something that has changed."""

import json
import re
from collections.abc import Iterable
from xml.sax.saxutils import escape

from fastnmm._cli.formats.tiff.pyramids import Change

OME_TYPES = {name: name.encode() for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")}
OME_TYPES |= {"float32": b"float", "float64": b"double", "complex64": b"complex", "complex128": b"double-complex"}
OME_PIXELS = re.compile(rb"<(?:\w+:)?Pixels\s[^>]*>")


def updated(description: bytes, change: Change, all_changes: Iterable[Change], new_name: str) -> bytes:
    """Return the description of a changed page, for a file with a new name."""
    page = change.page
    if page.is_ome:
        return _retyped(renamed(description, page.parent.filename, new_name), all_changes)
    if change.pixels.shape == page.shape or not description.startswith(b'{"') or not page.is_shaped:
        return description
    # tifffile's own gives the shape of the array, which gains an axis when a palette becomes colours.
    fields = json.loads(description.rstrip(b"\0"))
    leading = len(fields["shape"]) - len(page.shape)
    fields["shape"] = [*fields["shape"][:leading], *change.pixels.shape]
    if "axes" in fields:
        fields["axes"] = fields["axes"][:leading] + change.pixels.axes
    return json.dumps(fields).encode() + b"\0"


def renamed(description: bytes, old_name: str, new_name: str) -> bytes:
    """Return OME-XML that names the new file for each plane. A reader would fetch the noisy ones from the old."""
    old, new = (
        b'FileName="%s"' % escape(name, {'"': "&quot;"}).encode(errors="replace") for name in (old_name, new_name)
    )
    return description.replace(old, new)


def _retyped(description: bytes, changes: Iterable[Change]) -> bytes:
    """Return OME-XML with the new type of each image. Images that had one type must still have one."""
    new_types = {OME_TYPES.get(change.pixels.dtype.name): change.encoding for change in changes if change.is_retyped}

    def with_new_type(element: re.Match[bytes]) -> bytes:
        old = re.search(rb"""(\sType=["'])([\w-]+)""", element[0])
        encoding = old and new_types.get(b"uint8" if old[2] == b"bit" else old[2].lower())
        if not old or not encoding:
            return element[0]
        text = element[0].replace(old[0], old[1] + OME_TYPES[encoding.dtype.name])
        return re.sub(rb"""(\sSignificantBits=["'])\d+""", rb"\g<1>%d" % encoding.depth, text)

    return OME_PIXELS.sub(with_new_type, description)
