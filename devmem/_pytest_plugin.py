"""``--devmem-leaks``, ``--devmem-sanitize`` and the markers. Without them it does nothing."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

import pytest

import devmem

from ._core.errors import LeakError
from ._core.units import format_bytes

if TYPE_CHECKING:
    from collections.abc import Generator, Iterator


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devmem")
    group.addoption("--devmem-leaks", action="store_true", help="fail each test that leaks device memory")
    group.addoption(
        "--devmem-sanitize", action="store_true", help="fail each test whose kernels write outside a buffer"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "devmem_limit(size): fail if the test's device memory peaks above size"
    )
    config.addinivalue_line("markers", "devmem_allow_leaks: exempt the test from --devmem-leaks")
    if config.getoption("--devmem-sanitize"):  # For the whole run, to cover what fixtures and imports make.
        undo = ExitStack()
        config.add_cleanup(undo.close)
        undo.enter_context(devmem.sanitize())


@contextmanager
def _checked_for_bad_writes(item: pytest.Item) -> Iterator[None]:
    with devmem.sanitize() if item.config.getoption("--devmem-sanitize") else nullcontext():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, object, object]:
    with _checked_for_bad_writes(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, object, object]:
    with _checked_for_bad_writes(item):
        return (yield)


@contextmanager
def _capped(marker: pytest.Mark) -> Iterator[None]:
    from ._core.sizes import parse_size  # Here, so that a pytest run that uses none of this loads no NumPy.

    sizes = [*marker.args, *marker.kwargs.values()]
    if len(sizes) != 1:
        pytest.fail('devmem_limit takes one size, as in devmem_limit("64MiB").', pytrace=False)
    limit = parse_size(sizes[0], "devmem_limit")
    with devmem.peak() as top:
        before = top.nbytes
        yield
    if top.nbytes - before > limit:
        text = (
            f"device memory peaked at {format_bytes(top.nbytes - before)}, "
            f"past devmem_limit of {format_bytes(limit)}.\n{top}"
        )
        pytest.fail(text, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    with _checked_for_bad_writes(item):
        return (yield from _checked_for_leaks(item))


def _checked_for_leaks(item: pytest.Item) -> Generator[None, object, object]:
    marker = item.get_closest_marker("devmem_limit")
    checks_leaks = item.config.getoption("--devmem-leaks") and not item.get_closest_marker(
        "devmem_allow_leaks"
    )
    if marker is None and not checks_leaks:
        return (yield)
    passed = False
    try:
        with ExitStack() as stack:
            if checks_leaks:
                stack.enter_context(devmem.no_leaks())
            if marker is not None:
                stack.enter_context(_capped(marker))
            result = yield
            passed = True
    except LeakError as error:
        if not passed:
            raise
        raise pytest.fail.Exception(f"LeakError: {error}", pytrace=False) from None
    return result
