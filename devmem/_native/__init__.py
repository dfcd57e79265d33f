"""The mechanism: blocks, counters, call sites and the life of one allocation. It is always compiled.

This layer has one rule: while it changes its state it holds the GIL, calls no Python and makes no Python
object. Another thread, a finalizer or a KeyboardInterrupt can only run where Python does, so none of them
can see a change half made, and no lock is needed. When the mechanism needs a decision, a segment or an
event, it finishes its change first and then hands over to the Python layer.

Dropping a reference can run Python too. So a function that lets go of an object does it last.
"""

import importlib.util

if importlib.util.find_spec(f"{__name__}.allocation") is None:
    raise ImportError(
        f"devmem's core is not compiled in {__path__[0]}. If that is a clone and you have installed devmem, "
        "start Python in another folder. To work in the clone, run `pip install -e .` there."
    )
