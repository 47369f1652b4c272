"""One module for each file format: how to list its arrays, and how to lay out new ones.

A program uses few formats, so each is imported when a file of its kind is first met.
"""

import importlib
from types import ModuleType

from outsize.storage.remote.ranges import AnyFile

# By suffix. Each has `can_name`, and all but Zarr have `create`.
WRITERS = {
    ".npy": "npy",
    ".safetensors": "safetensors",
    ".zarr": "zarr.writer",
    ".h5": "hdf5.writer",
    ".hdf5": "hdf5.writer",
}
BY_RANGES = ("npy", "safetensors", "hdf5.reader")  # the readers that take a remote file
NPY_MAGIC = b"\x93NUMPY"
ZIP_MEMBER = b"PK\3\4"

_EMPTY_ZIP = b"PK\5\6"
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_UNREAD = (
    (0, b"SIMPLE  =", "FITS, which astropy reads"),
    (0, b"GRIB", "GRIB, which cfgrib reads for xarray"),
    (344, b"n+1\0", "NIfTI, which nibabel reads"),
    (344, b"ni1\0", "NIfTI, which nibabel reads"),
    (4, b"n+2\0", "NIfTI, which nibabel reads"),
    (0, b"MATLAB 5.0", "a MAT file older than version 7.3, which scipy.io reads"),
    (0, b"\x0e\x03\x13\x01", "HDF4, which pyhdf reads"),
    (0, b"ARROW1", "Arrow, which pyarrow reads"),
    (128, b"DICM", "DICOM, which pydicom reads"),
    (208, b"MAP ", "MRC, which mrcfile reads"),
    (0, b"\x1f\x8b\x08", "compressed with gzip, as a NIfTI .nii.gz is, which nibabel reads"),
)


def writer(suffix: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{WRITERS[suffix]}")


def reader(file: AnyFile) -> ModuleType | None:
    """The module whose `read_contents` suits the file's signature, if it has one that we know."""
    name = _identify(file)
    return importlib.import_module(f"{__name__}.{name}") if name else None


def _identify(file: AnyFile) -> str | None:
    lead = file.read(0, 9)
    if lead.startswith(NPY_MAGIC):
        return "npy"
    # The length of a safetensors header can look like the short signatures below; its top bytes are zero.
    if lead[4:] == b"\0\0\0\0{":
        return "safetensors"
    if lead.startswith((ZIP_MEMBER, _EMPTY_ZIP)):
        return "npz"
    if lead.startswith(b"PAR1"):
        return "parquet"
    if lead.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "tiff"
    if lead.startswith((b"CDF\1", b"CDF\2", b"CDF\5")):
        return "netcdf3"
    # At the start, or after a user block of 512 bytes times a power of two.
    if any(file.read(at, 8) == _HDF5_MAGIC for at in (0, *(2**k for k in range(9, file.size.bit_length())))):
        return "hdf5.reader"
    if lead[8:] == b"{" and not is_json(lead):  # with an absurd length, to be refused as such
        return "safetensors"
    return None


def unread_format(file: AnyFile) -> str | None:
    """The name of a well-known format that Outsize does not read, and of a library that does."""
    return next((name for at, mark, name in _UNREAD if file.read(at, len(mark)) == mark), None)


def is_json(lead: bytes) -> bool:
    return lead.lstrip().startswith(b"{")
