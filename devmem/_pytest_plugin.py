"""``--devmem-leaks`` and the ``devmem_limit`` marker. Without them it does nothing."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import pytest

from ._core.errors import LeakError
from ._core.ledger import Gauge
from ._core.sizes import format_bytes, parse_size
from ._diagnostics.guards import no_leaks
from ._install import install

if TYPE_CHECKING:
    from collections.abc import Generator, Iterator


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("devmem").addoption(
        "--devmem-leaks", action="store_true", help="fail each test that leaks device memory"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "devmem_limit(size): fail if the test's device memory peaks above size"
    )


@contextmanager
def _capped(marker: pytest.Mark) -> Iterator[None]:
    sizes = [*marker.args, *marker.kwargs.values()]
    if len(sizes) != 1:
        pytest.fail('devmem_limit takes one size, as in devmem_limit("64MiB").', pytrace=False)
    limit, gauge = parse_size(sizes[0], "devmem_limit"), Gauge()
    try:
        before = gauge.read()
        yield
        peak = gauge.read() - before
    finally:
        gauge.close()
    if peak > limit:
        text = f"device memory peaked at {format_bytes(peak)}, past devmem_limit of {format_bytes(limit)}."
        pytest.fail(text, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    marker = item.get_closest_marker("devmem_limit")
    checks_leaks = item.config.getoption("--devmem-leaks")
    if marker is None and not checks_leaks:
        return (yield)
    passed = False
    try:
        with ExitStack() as stack:
            stack.enter_context(install())
            if checks_leaks:
                stack.enter_context(no_leaks())
            if marker is not None:
                stack.enter_context(_capped(marker))
            result = yield
            passed = True
    except LeakError as error:
        if not passed:
            raise
        raise pytest.fail.Exception(f"LeakError: {error}", pytrace=False) from None
    return result
