"""A task can start processes of its own, however its program was started."""

import multiprocessing
import textwrap

import pytest

from tests.marks import needs
from tests.support import python, run

pytestmark = pytest.mark.timeout(120)

PROGRAM = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
import devmem

print("the program runs", flush=True)
FACTOR = 3

@dataclass
class Point:
    x: int

def scale(point):
    return Point(point.x * FACTOR)

def task():
    results = {}
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            results[method] = pool.apply_async(scale, [Point(2)]).get(30)
    with ProcessPoolExecutor(1) as executor:
        results["executor"] = executor.submit(scale, Point(2)).result(30)
    results["isolated"] = devmem.isolated(scale, Point(2))
    return results

def main():
    print(*(name for name, result in devmem.isolated(task).items() if result == Point(6)))
"""


@pytest.mark.parametrize("start", ["guarded script", "unguarded script", "-c", "-m", "IPython"])
def test_a_task_runs_the_programs_functions_in_processes_of_its_own(start, tmp_path):
    code = PROGRAM + ("if __name__ == '__main__': main()" if start == "guarded script" else "main()")
    (tmp_path / "program.py").write_text(code)
    arguments = {
        "-c": ["-c", code],
        "-m": ["-m", "program"],
        "IPython": ["-m", "IPython", "--quick", "--HistoryManager.enabled=False", "-c", code],
    }
    result = python(*arguments.get(start, ["program.py"]), cwd=tmp_path)
    methods = " ".join(multiprocessing.get_all_start_methods())
    assert result.stdout.endswith(f"the program runs\n{methods} executor isolated\n"), result.stderr
    assert (result.returncode, result.stdout.count("the program runs"), result.stderr) == (0, 1, "")


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_pools_initializer_sets_the_scripts_globals_for_the_pools_tasks(method):
    run(f"""
        import multiprocessing, devmem
        factor, table = 0, {{}}
        def initialize(value):
            global factor
            factor = table["offset"] = value
        def helper(x):
            return x * factor + table.get("offset", 0)
        def task():
            with multiprocessing.get_context({method!r}).Pool(1, initialize, [10]) as pool:
                return [pool.apply(lambda x: helper(x), [x]) for x in (1, 2)], factor
        with devmem.Workers() as workers:
            assert workers.submit(task).result() == ([20, 30], 0)
            factor = 3
            assert workers.submit(helper, 2).result() == 6
    """)


@needs("fork")
def test_a_tasks_process_does_not_fork_by_default_and_takes_a_closure_over_a_queue():
    run("""
        import multiprocessing, os, devmem
        def task():
            forks, queue = [], multiprocessing.Queue()
            os.register_at_fork(before=lambda: forks.append(1))
            child = multiprocessing.Process(target=lambda: queue.put("sent"))
            child.start()
            message = queue.get(timeout=30)
            child.join()
            return message, forks
        assert devmem.isolated(task) == ("sent", [])
    """)


def test_the_programs_own_multiprocessing_is_left_as_it_was():
    run("""
        import multiprocessing, pickle, pytest, devmem
        devmem.isolated(int)
        assert multiprocessing.get_start_method(allow_none=True) is None
        assert not multiprocessing.active_children()
        with pytest.raises(pickle.PicklingError):
            multiprocessing.Pipe()[0].send(lambda: 0)
    """)


def test_executors_that_a_task_leaves_open_let_its_worker_exit_by_itself():
    code = """
        import atexit, sys, devmem
        from concurrent.futures import ProcessPoolExecutor
        def task():
            atexit.register(print, "not killed")
            sys.kept = ProcessPoolExecutor(1), devmem.Workers()
            return [each.submit(abs, -1).result() for each in sys.kept]
        print(devmem.isolated(task))
    """
    result = python("-X", "dev", "-c", textwrap.dedent(code))
    assert (result.stdout, result.stderr) == ("not killed\n[1, 1]\n", "")


@needs("fork")
def test_a_forked_copy_of_a_task_does_not_answer_for_it():
    run("""
        import os, sys, devmem
        def task(finish):
            child = os.fork()
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else finish()
        with devmem.Workers() as pool:
            assert list(pool.map(task, [int, lambda: sys.exit(4)])) == [0, 4]
            assert pool.submit(abs, -2).result() == 2
    """)


def test_a_task_that_starts_itself_without_end_is_stopped(soak):
    if not soak:
        pytest.skip("starts ten interpreters, one after another")
    run("""
        import pytest, devmem
        def task(depth):
            assert depth <= 10
            devmem.isolated(task, depth + 1)
        with pytest.raises(RuntimeError, match="nested 10 deep"):
            task(0)
    """)
