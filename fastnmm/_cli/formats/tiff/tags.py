"""The TIFF tags and values that we act on. Every other tag is copied without being understood."""

import enum


class Tag(enum.IntEnum):
    WIDTH = 256
    LENGTH = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    DESCRIPTION = 270
    STRIP_OFFSETS = 273
    ORIENTATION = 274
    SAMPLES_PER_PIXEL = 277
    ROWS_PER_STRIP = 278
    STRIP_BYTE_COUNTS = 279
    X_RESOLUTION = 282
    Y_RESOLUTION = 283
    PLANAR_CONFIGURATION = 284
    PREDICTOR = 317
    COLOUR_MAP = 320
    TILE_WIDTH = 322
    TILE_LENGTH = 323
    TILE_OFFSETS = 324
    TILE_BYTE_COUNTS = 325
    SUB_DIRECTORIES = 330
    SAMPLE_FORMAT = 339
    JPEG_OFFSET = 513
    JPEG_BYTE_COUNT = 514
    YCBCR_COEFFICIENTS = 529
    REFERENCE_BLACK_WHITE = 532
    DEPTH = 32997
    TILE_DEPTH = 32998
    GDAL_METADATA = 42112
    GDAL_NO_DATA = 42113


class Photometric(enum.IntEnum):
    MIN_IS_WHITE = 0
    MIN_IS_BLACK = 1
    RGB = 2
    PALETTE = 3
    MASK = 4
    SEPARATED = 5
    YCBCR = 6
    CIELAB = 8
    ICCLAB = 9


# Where a page's samples are, by preference: the offsets of its segments, and their sizes.
SEGMENT_TAGS = {
    Tag.TILE_OFFSETS: Tag.TILE_BYTE_COUNTS,
    Tag.STRIP_OFFSETS: Tag.STRIP_BYTE_COUNTS,
    Tag.JPEG_OFFSET: Tag.JPEG_BYTE_COUNT,
}
# How the samples are laid out and compressed. These are taken from the encoder.
OF_THE_LAYOUT = {
    *SEGMENT_TAGS,
    *SEGMENT_TAGS.values(),
    Tag.WIDTH,
    Tag.LENGTH,
    Tag.DEPTH,
    Tag.BITS_PER_SAMPLE,
    Tag.SAMPLE_FORMAT,
    Tag.SAMPLES_PER_PIXEL,
    Tag.PLANAR_CONFIGURATION,
    Tag.ROWS_PER_STRIP,
    Tag.TILE_WIDTH,
    Tag.TILE_LENGTH,
    Tag.TILE_DEPTH,
    Tag.COMPRESSION,
    Tag.PREDICTOR,
}
# Bit order, free space, and the options and tables of fax, JPEG and LERC, none of which we write.
OF_THE_OLD_CODEC = {266, 288, 289, 292, 293, 347, *range(512, 522), 50674}
OF_THE_OLD_DTYPE = {280, 281, 301, 340, 341}  # the range of the samples, and a table with an entry for each value
OF_YCBCR = {529, 530, 531, 532}
POINTING_TO_DIRECTORIES = {Tag.SUB_DIRECTORIES, 400, 34665, 34853, 40965}  # global, Exif, GPS, interoperability
