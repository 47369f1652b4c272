"""HDF5 and NetCDF-4, through h5py.

h5py lets one thread work at a time, so it is asked where the bytes are wherever that is enough: contiguous
datasets are read and written as raw data, and deflated chunks are inflated here. No file stays open.
"""
