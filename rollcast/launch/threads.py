"""Thread-pool settings for Rollcast's processes. A variable that the user has set is left alone."""

QUIET_THREADS = {
    # Services share cores, so NumPy's BLAS gets one thread, and OpenMP's sleep soon after their work.
    "OPENBLAS_NUM_THREADS": "1",
    "GOMP_SPINCOUNT": "20000",
    "KMP_BLOCKTIME": "1",
}
