"""Image formats that nlnet does not read, named so that users know what to do."""

import os
import re

SIGNATURE_BYTES = 132

# Most of these are TIFFs whose first page is a thumbnail, so only the name tells.
_RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw", ".3fr", ".iiq")
_RAW = "a camera RAW file. Develop it to TIFF or JPEG, for example with darktable or rawpy"
_SIGNATURES = {
    rb"....ftyp(hei[cxms]|hev[cx]|mif1(?!.*avif))": (
        "a HEIC photo. Convert it to JPEG, for example with heif-convert or pillow-heif"
    ),
    rb".{128}DICM": "a DICOM file. Convert it to PNG with pydicom, or to NIfTI with dcm2niix",
    rb"II\*\0....CR|....ftypcrx |FUJIFILMCCD|IIR[OS]|IIU\0": _RAW,
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL file. Convert it to PNG, for example with djxl",
}


def describe(path: str, start: bytes) -> str | None:
    """A sentence with the format and the fix, given a file's first SIGNATURE_BYTES, or None."""
    kinds = [kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)]
    if os.path.splitext(path)[1].lower() in _RAW_SUFFIXES and start[:2] in (b"II", b"MM"):
        kinds.append(_RAW)
    return f"{path} is {kinds[0]}." if kinds else None
