import gc
import multiprocessing

import pytensor

# Compiling makes millions of objects, and by default the collector would keep passing over them.
gc.set_threshold(100_000, 20, 100)
# Otherwise each worker process imports PyMC anew.
multiprocessing.set_forkserver_preload(["pymc_mhext"])


def pytest_configure(config):
    """PyTensor would compile C for each operation of an inner graph that it evaluates once."""
    config.c_compiler, pytensor.config.cxx = pytensor.config.cxx, ""
