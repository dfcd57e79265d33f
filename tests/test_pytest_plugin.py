import re

from tests.support import python

SUITE = """
import devmem, pytest
kept = []

@pytest.fixture(scope="module")
def table():
    with devmem.alloc(2**24) as buf:
        yield buf

def test_clean(table):
    with devmem.alloc(100): pass

def test_keeps():
    kept.append(devmem.alloc(100))

def test_forgets():
    local = devmem.alloc(100)

def test_fails_by_itself():
    local = devmem.alloc(100)
    assert 1 == 2

@pytest.mark.devmem_limit("1MiB")
def test_within(table):
    for _ in range(5):
        devmem.alloc(2**20).close()

@pytest.mark.devmem_limit("1MiB")
def test_beyond():
    devmem.alloc(2**21).close()

@pytest.mark.devmem_allow_leaks
def test_fills_a_cache():
    kept.append(devmem.alloc(100))

def test_plans_an_fft():
    if devmem.context().backend == "cuda":  # The stand-in has no cuFFT, so this puts a plan in by hand.
        import cupy, types
        plan = types.SimpleNamespace(gpus=None, work_area=cupy.cuda.alloc(4096))
        cupy.fft.config.get_plan_cache()["key", 0] = plan
"""


def failures(tmp_path, *flags):
    (tmp_path / "test_suite.py").write_text(SUITE)
    output = python("-m", "pytest", "--strict-markers", *flags, cwd=tmp_path).stdout
    assert "error" not in output.splitlines()[-1]
    return set(re.findall(r"FAILED \S+::test_(\w+)", output)), output


def test_without_the_flag_only_the_marker_acts(backend, tmp_path):
    failed, output = failures(tmp_path)
    assert failed == {"fails_by_itself", "beyond"} and "peaked at 2.0 MiB" in output


def test_the_flag_fails_each_test_that_leaks(backend, tmp_path):
    failed, output = failures(tmp_path, "--devmem-leaks")
    assert failed == {"keeps", "forgets", "fails_by_itself", "beyond"}
    assert "test_suite.kept[0]" in output and "test_suite.py:17" in output and "assert 1 == 2" in output


def test_a_bad_debug_setting_fails_only_the_tests_that_use_a_device(backend, tmp_path):
    (tmp_path / "test_suite.py").write_text(
        "import devmem\ndef test_plain(): assert 1\ndef test_device(): devmem.alloc(1).close()\n"
    )
    output = python("-m", "pytest", "--devmem-leaks", cwd=tmp_path, env={"DEVMEM_DEBUG": "2"}).stdout
    assert "1 failed, 1 passed" in output and "ValueError: cannot read DEVMEM_DEBUG='2'" in output
