"""Picture and sound formats. Each can `read` a file, and make a `writer`, which refuses early what would be lost."""

from fastnmm._cli.formats import png, tiff, wav

FORMATS = {".tif": tiff, ".tiff": tiff, ".png": png, ".wav": wav}
