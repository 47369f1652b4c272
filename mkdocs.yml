site_name: Outsize
nav:
  - First steps: index.md
  - Coming from NumPy, xarray or Dask: coming-from.md
  - Choosing a budget: budgets.md
  - Why is it slow?: slow.md
  - Running a function: running.md
  - Files: files.md
  - xarray: xarray.md
  - Matrices, transforms and solvers: numerical-work.md
  - Plain JAX on disk arrays: disk-arrays.md
  - Low precision: low-precision.md
  - Dynamic sizes: dynamic-sizes.md
  - Named axes: named-axes.md
  - Clusters and GPUs: clusters-and-gpus.md
  - What functions cost: primitives.md
  - Extending: extending.md
  - Performance: performance.md
  - Architecture: architecture.md
  - API reference: reference.md
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # some public names are wrappers, whose docstrings are set at import
            docstring_options:
              warnings: false
            show_root_heading: true
            show_source: false
