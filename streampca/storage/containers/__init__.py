"""The byte work: trees of n-dimensional arrays in HDF5, Zarr and NetCDF 3, and `.npy` files."""
