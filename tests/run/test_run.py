"""`devmem run` on programs that have never heard of devmem."""

import json
import signal

import pytest

from tests.support import ENDED_BY_CTRL_C, WINDOWS, MiB, python

UPLOAD = {
    "opencl": "import pyopencl as cl, pyopencl.array; own = cl.create_some_context(False); "
    "q = cl.CommandQueue(own); new = lambda n: pyopencl.array.empty(q, n, 'u1')",
    "cuda": "import cupy; new = lambda n: cupy.empty(n, 'u1')",
}


def test_a_leak_is_named_with_its_source_and_holder(backend, launch, tmp_path):
    code = f"{UPLOAD[backend]}\nkept = []\nfor step in range(60):\n    kept.append(new({MiB}))\nprint('done')"
    result = launch(code, "--json", "out.json")
    assert (result.returncode, result.stdout) == (0, "done\n")
    for words in (
        "job.py:1 in <lambda>: 60.0 MiB",
        "keeps growing by 1.0 MiB",
        "new = lambda",
        "__main__.kept[0]",
    ):
        assert words in result.stderr
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["format"], stored["external_bytes"]) == (1, 60 * MiB)
    assert launch(code, "--fail-on-leak").returncode == 1


def test_growth_inside_a_function_that_has_returned_is_still_named(backend, launch):
    main = "def main():\n    kept = []\n    for _ in range(500): kept.append(new(1024))"
    result = launch(f"{UPLOAD[backend]}\n{main}\nmain()", "--fail-on-leak")
    assert result.returncode == 1 and "keeps growing by 1.0 KiB" in result.stderr
    assert "held by kept[" in result.stderr and "in main)" in result.stderr


@pytest.mark.parametrize(
    "loop",
    [
        "for n in range(3000): x = new(1 + n * 7919 % 5000)",
        "cache = {}\nfor n in range(600): cache[n % 100] = new(1024)",
        "for _ in range(20): batch = None; batch = [new(1024) for _ in range(60)]",
        "layers = [new(1024) for _ in range(80)]\nfor n in range(300): x = new(9)",
        "def main():\n    tiles = [new(1024) for _ in range(100)]\nmain()",
    ],
    ids=["noise", "bounded cache", "sawtooth", "set-up", "comprehension"],
)
def test_a_healthy_program_passes(backend, launch, loop):
    result = launch(f"{UPLOAD[backend]}\n{loop}", "--fail-on-leak")
    assert result.returncode == 0 and "growing" not in result.stderr, result.stderr


def test_a_run_too_short_to_judge_still_shows_the_line_that_rose(backend, launch):
    result = launch("import devmem\npool, kept = devmem.Pool(limit='25MiB'), []\nwhile True:\n"
                    "    kept.append(pool.alloc(2**20).array)")  # fmt: skip
    assert "the program ended with OutOfMemoryError, 1 line rose" in result.stderr
    assert "job.py:4 in <module>: 25.0 MiB in 25 buffers, rose by 1.0 MiB per allocation" in result.stderr


@pytest.mark.parametrize(
    ("code", "words"), [("b = devmem.alloc(9)", "left open"), ("devmem.alloc(9)", "finalizer")]
)
def test_an_unclosed_or_leaked_buffer_fails(backend, launch, code, words):
    result = launch(f"import devmem\n{code}", "--fail-on-leak")
    assert result.returncode == 1 and words in result.stderr and "job.py:2" in result.stderr


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ("sys.exit(7)", 7, ""),
        ("sys.exit('gave up')", 1, "gave up"),
        ("devmem.Pool(limit=1).alloc(9)", 1, "OutOfMemoryError"),
        ("signal.raise_signal(signal.SIGINT)", ENDED_BY_CTRL_C, "KeyboardInterrupt"),
        ("signal.raise_signal(signal.SIGTERM)", 3 if WINDOWS else -signal.SIGTERM, ""),
        ("sys.stderr.close()", 0, ""),
    ],
)
@pytest.mark.only("opencl")
def test_the_report_comes_however_the_script_ends(backend, launch, ending, code, words):
    result = launch(
        f"import devmem, signal, sys\ndef main():\n    big = devmem.alloc(99).array\n    {ending}\nmain()"
    )
    assert result.returncode == code and words in result.stderr and "job.py:3 in main" in result.stderr
    assert "_cli" not in result.stderr and result.stderr.count("Traceback") <= 1


@pytest.mark.only("opencl")
def test_contexts_made_in_a_loop_get_a_hint(backend, launch):
    result = launch("import pyopencl as cl\nfor _ in range(5):\n    cl.create_some_context(False)")
    assert "5 contexts made" in result.stderr and "job.py:3 in <module> made 5 contexts" in result.stderr


def test_the_script_sees_what_python_would_show_it(launch, tmp_path):
    (tmp_path / "beside.py").write_text("")
    code = """
        import atexit, pickle, sys, threading, beside
        class Local: pass
        pickle.dumps(Local())
        threading.Timer(0.1, print, ["thread"]).start()
        atexit.register(print, "exit")
        print(__name__, __file__, sys.argv[1:], "cupy" in sys.modules, "pyopencl" in sys.modules)
    """
    arguments = ["--html", "-m", "--", "a b"]
    under_devmem = launch(code, arguments=arguments)
    assert under_devmem.stdout == python("job.py", *arguments, cwd=tmp_path).stdout != ""
    as_module = python("-m", "devmem", "run", "-m", "job", *arguments, cwd=tmp_path)
    assert as_module.stdout == under_devmem.stdout and "saw no device allocations" in as_module.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_script_saved_on_windows_runs(tmp_path, encoding):
    cookie = "# coding: latin-1\r\n" * (encoding == "latin-1")
    (tmp_path / "my job.py").write_bytes(f"{cookie}print(ord('é'))\r\n".encode(encoding))
    assert python("-m", "devmem", "run", "my job.py", cwd=tmp_path).stdout == "233\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "missing.py"),
        (["-m", "missing"], "missing"),
        ([], "name a script"),
        (["--htm", "x", "job.py"], "--htm"),
        (["--html", "no/folder.html", "job.py"], "no/folder.html"),
        (["--json", ".", "job.py"], "directory"),
        (["--html", "job.py", "job.py"], "overwrite"),
        (["--html", "x", "--json", "x", "job.py"], "same file"),
    ],
)
def test_a_bad_command_is_one_line_and_starts_nothing(tmp_path, arguments, words):
    (tmp_path / "job.py").write_text("print('started')")
    result = python("-m", "devmem", "run", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr and [path.name for path in tmp_path.iterdir()] == ["job.py"]
