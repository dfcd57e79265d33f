"""The public surface is a promise: a name or argument may be added here, and none may go."""

import dataclasses
import inspect

import pytest

import devmem
import devmem.dask

ALLOCATING = {
    "alloc": "shape, dtype=uint8, *, queue=None, label=None",
    "zeros": "shape, dtype, *, queue=None, label=None",
    "to_device": "host, dtype=None, *, queue=None, label=None",
}
FUNCTIONS = {
    **ALLOCATING,
    "available_bytes": "",
    "batches": "source, rows, *, queue=None",
    "close": "*objects",
    "context": "device=None",
    "debug": "on=True",
    "devices": "",
    "install": "*, pool=False",
    "isolated": "fn, /, *args, **kwargs",
    "map_batches": "function, source, out=None, *, rows=None, overlap=0, queue=None",
    "no_leaks": "",
    "peak": "",
    "pinned": "shape, dtype=uint8, *, label=None",
    "release_all": "",
    "report": "label=None, *, interval=None, file=None",
    "sanitize": "on=True",
    "scope": "",
    "scoped": "function",
    "share": "array",
    "snapshot": "",
    "trim": "",
    "use": "obj",
    "watch": "iterable, *, max_growth=None",
    "why": "target=None",
    "Pool": "context=None, *, limit=None, spill=False",
    "Workers": "max_workers=1, *, max_tasks=None, max_growth=None, devices=None",
}
METHODS = {
    "Buffer": {
        "set": "host, *, start=None",
        "get": "*, out=None, start=0, stop=None",
        "fill": "value",
        "copy_from": "other",
        "used_on": "queue",
        "close": "",
        "detach": "",
        "reshape": "shape",
        "view": "dtype",
        "set_async": "host, *, queue=None",
        "get_async": "*, out=None, queue=None",
    },
    "HostBuffer": {"close": "", "detach": ""},
    "Transfer": {"wait": ""},
    "Context": {**ALLOCATING, "pinned": FUNCTIONS["pinned"], "synchronize": "", "close": ""},
    "Pool": {**ALLOCATING, "trim": "", "close": ""},
    "Scope": {"keep": "value", "use": "obj"},
    "Record": {"close": ""},
    "Snapshot": {"to_dict": ""},
    "Site": {},
    "DeviceInfo": {},
}
ATTRIBUTES = {
    "Buffer": "shape dtype size nbytes label context closed queue data array",
    "HostBuffer": "array shape dtype nbytes closed",
    "Transfer": "done",
    "Context": "backend device handle queue pool closed",
    "Pool": "limit closed allocator",
    "Snapshot": "live_bytes live_count retained_bytes cached_bytes reserved_bytes peak_bytes external_bytes "
    "untracked_bytes leaked_count driver_allocs context_count pinned_bytes library_bytes "
    "library_cached_bytes spilled_bytes sites devices",
    "Site": "file line function label live_bytes live_count retained_bytes",
    "DeviceInfo": "id name total_bytes max_alloc_bytes",
}
OTHERS = (
    "Borrowed CorruptionError DevmemError ForkError InvalidSizeError LeakError LeakWarning NoDeviceError "
    "OutOfMemoryError Owned ReleasedError WorkerError"
)


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))[1:-1].replace("<class 'numpy.uint8'>", "uint8")


def test_the_names_are_exactly_these():
    assert set(devmem.__all__) == {*FUNCTIONS, *METHODS, *OTHERS.split()}
    assert dir(devmem) == devmem.__all__
    assert sorted(devmem.dask.__all__) == ["Plugin", "snapshot"]
    assert (arguments(devmem.dask.Plugin), arguments(devmem.dask.snapshot)) == ("limit=None", "client")
    assert all(getattr(devmem, name).__doc__ for name in devmem.__all__)


def test_the_functions_take_these_arguments():
    assert {name: arguments(getattr(devmem, name)) for name in FUNCTIONS} == FUNCTIONS


@pytest.mark.parametrize("name", METHODS)
def test_a_class_has_exactly_these_members_and_documents_them(name):
    cls = getattr(devmem, name)
    fields = {each.name for each in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    members = {member for member in dir(cls) if member[0] != "_"} - fields
    assert members | fields == {*METHODS[name], *ATTRIBUTES.get(name, "").split()}
    assert {method: arguments(getattr(cls, method)) for method in METHODS[name]} == METHODS[name]
    assert all(getattr(cls, member).__doc__ for member in members)
