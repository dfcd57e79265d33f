"""Python 3.11 can run finalizers, and so other threads, half way through copying a dict or a list."""

import re

from tests.support import ROOT, run


def test_a_finalizer_may_change_the_books_at_any_point_of_a_poll():
    run("""
        import gc
        from types import SimpleNamespace
        from devmem._core.ordering import releases
        from devmem._core.sanitizer import damage

        class Garbage:
            def __init__(self):
                self.me = self
            def __del__(self):
                releases.waiting.popitem()
                damage._unraised.clear()

        class Endless(releases.Release):
            def is_over(self):
                return False

        kept = []
        for poll in (releases.catch_up, releases.hurry_all, damage.unraised):
            for allocations_to_go in range(8):
                releases.waiting.clear()
                for _ in range(20):
                    releases.add(Endless())
                    damage._unraised.append(SimpleNamespace())
                gc.collect()
                gc.disable()
                Garbage()
                kept += [({}, []) for _ in range(200)]  # Recycling a dict or list starts no collection.
                gc.set_threshold(gc.get_count()[0] + allocations_to_go)
                gc.enable()
                poll()
                gc.set_threshold(700)
                gc.collect()
                assert len(releases.waiting) == 19 and damage.unraised() == []
    """)


def test_the_source_copies_with_constructors():
    sources = [path for path in (ROOT / "devmem").rglob("*") if path.suffix in (".py", ".pyx", ".pxi")]
    assert len(sources) > 100
    assert [path.name for path in sources if re.search(r"[\w)\]]\.copy\(\)", path.read_text())] == []
