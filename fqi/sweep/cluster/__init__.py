"""Jobs on a Dask cluster. No file system is shared.

`dispatch` locks a run's folder here, and sends an `order`. There, `hosting` makes the run in a
process of its own and a scratch folder, which `mirror` copies back as it fills. Importing the
package loads no Dask.
"""
