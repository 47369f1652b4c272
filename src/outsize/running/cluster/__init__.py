"""Running the steps of a plan on the workers of a Dask cluster. Dask is imported only when one is used."""
