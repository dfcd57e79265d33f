import sys
from weakref import WeakValueDictionary

from devmem._core.weak import live_values


class Value:
    pass


def test_values_that_are_added_or_die_during_the_read_do_not_disturb_it():
    kept, dying, added = [Value(), Value()], [Value() for _ in range(50)], []
    mapping = WeakValueDictionary({id(value): value for value in kept + dying})

    def interfere(frame, event, arg):
        """Runs between lines, where another thread could."""
        added.append(Value())
        mapping[id(added[-1])] = added[-1]
        del dying[-1:]
        return interfere

    tracer = sys.gettrace()
    sys.settrace(interfere)
    try:
        values = live_values(mapping)
    finally:
        sys.settrace(tracer)
    assert added
    assert values[:2] == kept
    assert None not in values
