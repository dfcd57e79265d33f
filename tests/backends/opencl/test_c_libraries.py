"""The observer sees a C library as it sees PyOpenCL, and never makes one hang or crash."""

import ctypes
import shutil
import threading

import numpy as np
import pyopencl as cl
import pytest

import devmem
from tests.marks import needs
from tests.support import WINDOWS, KiB, held, here, python, run

from . import client

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

ONES = np.ones(KiB, np.uint8)
INVALID_MEM_OBJECT = -38
LINKING = {"DLL": None} if WINDOWS else {"read-only table": "-Wl,-z,now,-z,relro", "no PLT": "-fno-plt"}


@pytest.fixture(scope="module", params=LINKING)
def path(request, tmp_path_factory):
    return client.build_linked(tmp_path_factory.mktemp("client"), "client", LINKING[request.param])


@pytest.fixture
def library(path, backend):
    devmem.context()  # So the library loads after the observer has started.
    return client.load(path)


@pytest.fixture
def queue(backend):
    return cl.CommandQueue(devmem.context().handle)


def test_its_retain_keeps_the_memory_until_its_release(library, queue):
    with devmem.to_device(ONES) as buf:
        address = buf.data.int_ptr
        library.keep(address)
    with devmem.zeros(KiB, np.uint8) as newcomer:
        newcomer.get()
        assert library.first_byte(queue.int_ptr, address) == 1 and held() == (KiB, KiB)
    library.drop(address)
    assert held() == (0, 0)


def test_its_work_holds_back_a_download_and_reuse(library, queue):
    gate = cl.UserEvent(queue.context)
    with devmem.to_device(ONES) as old, devmem.to_device(ONES) as kept:
        for each in (old, kept):
            assert library.fill(queue.int_ptr, each.data.int_ptr, 7, KiB, gate.int_ptr) == 0
        old.close()
        with devmem.to_device(ONES) as new:
            threading.Timer(0.1, gate.set_status, [0]).start()
            assert (kept.get() == 7).all() and (new.get() == 1).all()


@pytest.mark.exact_figures
def test_its_use_of_a_closed_buffer_is_refused_and_logged(library, queue, caplog):
    with devmem.to_device(ONES) as buf:
        address, line = buf.data.int_ptr, here(-1)
    assert library.fill(queue.int_ptr, address, 7, KiB, 0) == INVALID_MEM_OBJECT
    devmem.snapshot()
    assert "was refused" in caplog.text and line in caplog.text


def test_a_release_too_many_leaves_the_pool_its_buffer(library):
    with devmem.to_device(ONES) as buf:
        address = buf.data.int_ptr
        for _ in range(5):
            library.drop(address)
        assert (buf.get() == 1).all()


def test_its_memory_is_tracked_by_the_line_that_called_it(library, queue, path):
    with devmem.install():
        first, line = library.make(queue.context.int_ptr, 2000), here()
        second = library.make_in_a_thread(queue.context.int_ptr)
        sites = {site.live_bytes: f"{site.file}:{site.line}" for site in devmem.snapshot().sites}
        assert sites[2000].endswith(line) and sites[3000].endswith(f"{path.name}:0")
        with devmem.no_leaks():  # What was made before the block is no leak of the block's.
            library.drop(library.make(queue.context.int_ptr, 2000))
        with pytest.raises(devmem.LeakError, match=here(1)), devmem.no_leaks():
            third = library.make(queue.context.int_ptr, 4000)
        for each in (first, second, third):
            library.drop(each)
        assert devmem.snapshot().external_bytes == 0


def test_a_long_loop_that_nobody_watches_stays_small(library, queue, rig):
    with devmem.install():
        library.churn(queue.context.int_ptr, 5000)
        before, kept = rig.driver_bytes(), library.make(queue.context.int_ptr, 123)
        library.churn(queue.context.int_ptr, 30_000)
        grown = rig.driver_bytes() - before
        assert devmem.snapshot().external_bytes == 123
        library.drop(kept)
    assert grown < 16 << 20


def test_opencls_own_functions_are_seen_through_ctypes(queue):
    loader = ctypes.CDLL(str(client.pyopencls_loader()))
    with devmem.to_device(ONES) as buf:
        address = ctypes.c_void_p(buf.data.int_ptr)
        loader.clRetainMemObject(address)
    assert held() == (0, KiB)
    loader.clReleaseMemObject(address)
    assert held() == (0, 0)
    with pytest.raises(AttributeError, match=r"undefined symbol: clNothing|'clNothing' not found"):
        loader.clNothing  # noqa: B018


def test_used_on_orders_code_that_looks_the_functions_up_by_itself(rig, queue):
    unseen_copy = client.unseen("clEnqueueCopyBuffer", ctypes.c_int, 9)
    with devmem.zeros(KiB, np.uint8) as source, devmem.zeros(KiB, np.uint8) as target:
        threading.Timer(0.1, rig.write_late(rig.queue(), source.data, 7, KiB)).start()
        source.used_on(queue), target.used_on(queue)
        assert unseen_copy(queue.int_ptr, source.data.int_ptr, target.data.int_ptr, 0, 0, KiB, 0, 0, 0) == 0
        assert (target.get() == 7).all()


def test_a_library_that_was_loaded_earlier_and_binds_lazily_is_seen(tmp_path):
    path = client.build_linked(tmp_path, "lazy", "-Wl,-z,lazy")
    run(f"""
        import ctypes, os, devmem
        from tests.backends.opencl import client
        assert os.name == "nt" or ctypes.CDLL(None).dlopen({bytes(path)}, os.RTLD_LAZY)
        library = client.load({str(path)!r})
        with devmem.alloc(100) as buf:
            library.keep(buf.data.int_ptr)
        assert devmem.snapshot().retained_bytes == 100
    """)


@needs("global symbols")
def test_a_library_with_another_copy_of_the_loader_is_seen(tmp_path):
    copy, path = (
        shutil.copy(client.pyopencls_loader(), tmp_path / "loader.so"),
        client.build(tmp_path / "c.so"),
    )
    run(f"""
        import ctypes, numpy as np, devmem
        from tests.backends.opencl import client
        with devmem.install(), devmem.zeros(100, np.uint8) as buf:
            ctypes.CDLL({str(copy)!r}, ctypes.RTLD_GLOBAL)
            library, address, queue = client.load({str(path)!r}), buf.data.int_ptr, buf.queue
            library.keep(address), library.fill(queue.int_ptr, address, 7, 100, 0)
            assert (buf.get() == 7).all()
            library.make(queue.context.int_ptr, 50)
            buf.close()
            now = devmem.snapshot()
            assert (now.retained_bytes, now.external_bytes, list(now.devices)) == (100, 50, ["opencl:0"])
    """)


SET_UP = """
        import ctypes, os, sys, threading, numpy as np, pyopencl as cl, devmem
        from tests.backends.opencl import client
        devmem.install()
        library, context = client.load({path!r}), devmem.context().handle.int_ptr
"""


def test_a_thread_with_the_gil_may_wait_for_a_librarys_lock(path):
    """If the observer waited for the GIL inside the library's call, this would deadlock."""
    run(SET_UP.format(path=str(path)) + f"""
        holding_the_gil = client.load({str(path)!r}, ctypes.PyDLL)
        threads = [threading.Thread(target=library.churn, args=(context, 3000)) for _ in range(3)]
        for each in threads:
            each.start()
        while any(each.is_alive() for each in threads):
            holding_the_gil.locked()
            with devmem.zeros(64, "u1") as buf:
                assert not buf.get().any()
            devmem.snapshot()
        assert devmem.snapshot().external_bytes == 0
    """)  # fmt: skip


@needs("fork")
def test_a_child_that_is_forked_while_a_thread_is_in_the_observer_ends(path):
    run(SET_UP.format(path=str(path)) + """
        buf = devmem.zeros(64, "u1")
        handle, stop = buf.data, threading.Event()
        def work():
            while not stop.is_set():
                library.keep(handle.int_ptr), library.drop(handle.int_ptr)
        thread = threading.Thread(target=work)
        thread.start()
        for _ in range(20):
            if not (child := os.fork()):
                import _decimal  # It loads a library.
                buf.close(), devmem.snapshot()
                os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        stop.set()
    """)  # fmt: skip


def test_the_program_ends_with_work_pending(path):
    run(SET_UP.format(path=str(path)) + """
        queue, gate = cl.CommandQueue(devmem.context().handle), cl.UserEvent(devmem.context().handle)
        buffers = [devmem.zeros(64, "u1") for _ in range(4)]
        for each in buffers:
            library.fill(queue.int_ptr, each.data.int_ptr, 1, 64, gate.int_ptr)
        library.keep(buffers[0].data.int_ptr), buffers[0].close(), buffers[1].close()
        for kept in (queue, gate):  # Some drivers wait for a queue's work as it goes.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        address = buffers[2].data.int_ptr
        def work():
            while True:
                library.keep(address), library.drop(address)
        threading.Thread(target=work, daemon=True).start()
    """)  # fmt: skip


@pytest.mark.parametrize(
    ("loop", "status"),
    [("for _ in range(99): library.make(context, 1 << 20)", 1), ("[*map(library.drop, made())]", 0)],
    ids=["leak", "comprehension"],
)
def test_devmem_run_judges_its_memory(path, tmp_path, loop, status):
    (tmp_path / "job.py").write_text(
        "import pyopencl as cl; from tests.backends.opencl import client\n"
        f"library, own = client.load({str(path)!r}), cl.create_some_context(False); context = own.int_ptr\n"
        "made = lambda: [library.make(context, 1 << 20) for _ in range(99)]\n" + loop
    )
    result = python("-m", "devmem", "run", "--fail-on-leak", "job.py", cwd=tmp_path)
    expected = f"{path.name}, kept growing" if status else "no leak found"
    assert result.returncode == status and expected in result.stderr, result.stderr


def test_the_sanitizer_says_once_that_it_cannot_guard_its_memory(path):
    result = run(SET_UP.format(path=str(path)) + """
        with devmem.sanitize():
            for _ in range(3):
                library.drop(library.make(context, 64)), devmem.snapshot()
    """)  # fmt: skip
    assert result.stderr.count("cannot guard the memory that a C library allocates") == 1
