"""The formats of picture files, by suffix and by signature: those that rlle reads, and those that it can only name."""

SIGNATURE_BYTES = 132
CONVERT = "Convert such files to PNG, JPEG or TIFF"

IMAGE_SUFFIXES = frozenset((
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".dib", ".gif", ".tif", ".tiff",
    ".avif", ".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".j2k",
))  # fmt: skip
JPEG_SIGNATURE = b"\xff\xd8\xff"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")

UNSUPPORTED_SUFFIXES = {
    "DICOM": (".dcm", ".dicom", ".ima"),
    "medical volume": (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"),
    "microscopy": (".svs", ".ndpi", ".mrxs", ".scn", ".czi", ".nd2", ".lif", ".lsm", ".dm3", ".dm4", ".mrc"),
    "camera raw": (".raw", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"),
    "vector graphics": (".svg", ".svgz", ".eps", ".ai", ".emf", ".wmf"),
    "image editor": (".psd", ".psb", ".xcf", ".kra"),
    "video": (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"),
    "JPEG XL": (".jxl",),
    "JPEG XR": (".jxr", ".wdp"),
    "OpenEXR": (".exr",),
    "Radiance or ENVI": (".hdr",),
    "FITS": (".fits", ".fit", ".fts"),
    "TGA": (".tga",),
    "PCX": (".pcx",),
    "DDS": (".dds",),
    "QOI": (".qoi",),
    "PFM": (".pfm",),
    "icon": (".ico", ".icns"),
}
# Where each signature starts, and its bytes.
_UNSUPPORTED_SIGNATURES = {
    "DICOM": (128, b"DICM"),
    "PDF": (0, b"%PDF-"),
    "image editor": (0, b"8BPS"),
    "JPEG XL": (4, b"JXL "),
    "OpenEXR": (0, b"v/1\x01"),
    "FITS": (0, b"SIMPLE  ="),
    "NumPy": (0, b"\x93NUMPY"),
    "vector graphics": (0, b"<svg"),
}
_SIGNATURES = (JPEG_SIGNATURE, b"\x89PNG", b"GIF8", *TIFF_SIGNATURES)


def looks_like_image(start: bytes) -> bool:
    """Tell from a file's first bytes whether rlle reads it."""
    return start.startswith(_SIGNATURES) or start[8:12] in (b"WEBP", b"avif") or start[4:12] in HEIC_BRANDS


def unsupported_format(start: bytes) -> str | None:
    """Name the format of a picture that rlle does not read, from its first `SIGNATURE_BYTES`."""
    for name, (offset, signature) in _UNSUPPORTED_SIGNATURES.items():
        if start.startswith(signature, offset):
            return name
    return None
