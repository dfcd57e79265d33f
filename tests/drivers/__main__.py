"""Sets up each driver, runs its tests, and prints the counts. Name drivers to run only those."""

import sys

from tests import conda, debian
from tests.suites import CONTRACT
from tests.versions.environments import Environment, requirements
from tests.versions.running import main

RUNS = {
    "contract": ["--backend=opencl", *CONTRACT],
    "comparison and back end": ["--backend=opencl", "tests/backends/opencl", "tests/tracking/opencl"],
    "sanitizer on kernels": ["--backend=opencl", "tests/core/sanitizer/test_kernels.py"],
    "checks": [
        *("--backend=opencl", "tests/diagnostics/test_by_default.py", "tests/diagnostics/test_peak.py"),
        "tests/run/test_faults.py::test_released_memory_that_queued_work_keeps_is_a_backlog",
    ],
    "examples and batches": [
        *("--backend=opencl", "tests/test_examples.py", "tests/workloads/batches/test_batches.py"),
        *("tests/workloads/batches/test_mapping.py", "-k", "not dask and not 16_times"),
    ],
}


def register(environment, pattern):
    [library, *_] = sorted(environment.prefix.glob(pattern))
    (environment.prefix / "vendors").mkdir()
    (environment.prefix / "vendors" / "driver.icd").write_text(f"{library}\n")


def set_up_pocl_7(environment):
    conda.create(environment.prefix / "pocl", "pocl-cpu=7")
    register(environment, "pocl/lib/libpocl.so.*")


def from_debian(package, pattern):
    def set_up(environment):
        debian.unpack(package, environment.prefix / "debian")
        register(environment, f"debian/usr/lib/{pattern}")

    return set_up


def driver(name, set_up, packages=(), **variables):
    variables["OCL_ICD_VENDORS"] = "{prefix}/vendors"
    return Environment(name, [*requirements("opencl"), *packages], RUNS, variables, set_up)


DRIVERS = [
    Environment("pocl3", requirements("pocl"), RUNS),
    driver("pocl7", set_up_pocl_7),
    # The wheel's own driver files name the folder in which Intel built it.
    driver(
        "intel",
        lambda environment: register(environment, "lib/libintelocl.so"),
        ["intel-opencl-rt", "intel-cmplr-lib-rt"],
        LD_LIBRARY_PATH="{prefix}/lib",
    ),
    driver("rusticl", from_debian("mesa-opencl-icd", "*/libRusticlOpenCL.so.1"), RUSTICL_ENABLE="llvmpipe"),
    driver(
        "oclgrind",
        from_debian("oclgrind", "oclgrind/liboclgrind-rt-icd.so"),
        OCLGRIND_GLOBAL_MEM_SIZE=str(2 << 30),
    ),
]

if __name__ == "__main__":
    sys.exit(main("python -m tests.drivers", __doc__, DRIVERS))
