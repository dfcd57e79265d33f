"""A check turns tracking on for good. Each test or benchmark starts without it, as a program does."""

from devmem._core.ledger import ledger
from devmem._diagnostics import report
from devmem._tracking import switch


def forget_the_checks():
    switch._for_the_checks.close()
    report._reporter.cache_clear()
    ledger.stacks = None
