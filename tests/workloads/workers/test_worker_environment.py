"""What a worker takes over from its parent."""

import multiprocessing
import os
import subprocess
import sys

import pytest

import devmem
from tests.support import python, run

pytestmark = pytest.mark.timeout(120)


def test_a_worker_has_its_parents_path_arguments_directory_and_options(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "script.py").write_text(
        "import os, sys, devmem\n"
        "def state():\n"
        "    options = sys.flags.optimize, sys.flags.utf8_mode, sys.warnoptions\n"
        "    return sys.path, sys.argv, os.getcwd(), os.environ['SET_LATE'], options\n"
        "sys.path.append('added')\n"
        "os.chdir('elsewhere')\n"
        "os.environ['SET_LATE'] = 'yes'\n"
        "print(state(), devmem.isolated(state), sep='\\n')\n"
    )
    result = python("-B", "-O", "-Xutf8", "-Wignore::UserWarning", "script.py", "--shots", 3, cwd=tmp_path)
    parent, worker = result.stdout.splitlines()
    assert worker == parent


def test_a_module_from_the_first_directory_is_found_after_leaving_it(tmp_path):
    (tmp_path / "model.py").write_text("def answer(): return 42")
    code = "import os, model, devmem; pool = devmem.Workers(); os.chdir('/'); "
    code += "print(pool.submit(model.answer).result())"
    assert python("-c", code, cwd=tmp_path).stdout == "42\n"


def test_the_users_files_do_not_replace_standard_modules_while_a_worker_starts(tmp_path):
    for name in ("queue", "random", "signal"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('the wrong module')")
    run(f"""
        import os, sys, devmem
        with devmem.Workers(max_tasks=1) as pool:
            pool.submit(int).result()
            os.chdir({str(tmp_path)!r})
            sys.path.insert(0, os.getcwd())
            assert pool.submit(abs, -1).result() == 1
    """)


def test_a_worker_leaves_its_parents_input_alone_and_prints_after_it():
    code = "import sys, devmem; print(1); devmem.isolated(lambda: print(2, sys.stdin.read())); print(input())"
    env = {**os.environ, "PYTHONUNBUFFERED": ""}
    output = subprocess.check_output(
        [sys.executable, "-c", code], input="3\n", text=True, env=env, timeout=60
    )
    assert output == "1\n2 \n3\n"


def test_a_crash_prints_the_tasks_traceback():
    result = python("-c", "import os, devmem\ndef crash(): os.abort()\ndevmem.isolated(crash)")
    assert "Aborted" in result.stderr and "line 2 in crash" in result.stderr


def test_a_worker_that_cannot_start_fails_its_call():
    run("""
        import sys, pytest, devmem
        with devmem.Workers() as pool:
            path, sys.path = sys.path, []
            with pytest.raises(devmem.WorkerError, match="code 1"):
                pool.submit(len, bytes(1 << 20)).result()
            sys.path = path
            assert pool.submit(abs, -1).result() == 1
    """)


def test_multiprocessing_knows_a_worker_as_a_child():
    def task():
        parent = multiprocessing.parent_process()
        return parent.pid, parent.is_alive(), multiprocessing.current_process().name == "MainProcess"

    assert devmem.isolated(task) == (os.getpid(), True, False)


def test_a_task_can_use_its_parents_manager_and_shared_memory():
    result = run("""
        import multiprocessing, devmem
        from multiprocessing.shared_memory import SharedMemory
        def task(proxy, name):
            attached = SharedMemory(name)
            proxy.append(attached.buf[0])
        memory = SharedMemory(create=True, size=1)
        memory.buf[0] = 7
        with multiprocessing.Manager() as manager:
            seen = manager.list()
            for _ in range(2):  # The first worker's exit must not delete the memory.
                devmem.isolated(task, seen, memory.name)
            assert list(seen) == [7, 7]
        memory.unlink()
    """)
    assert result.stderr == ""
