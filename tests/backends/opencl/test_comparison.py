"""Each PyOpenCL call that takes a buffer does the same on devmem's memory as on a plain `cl.Buffer`."""

import functools
import inspect
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import devmem

pytestmark = [pytest.mark.only("opencl"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

SIZE, RW, ROW = 4000, cl.mem_flags.READ_WRITE, 200
FLOAT = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)
SOURCE = """
kernel void add(global uchar *x, global uchar *y) { x[get_global_id(0)] += y[get_global_id(0)]; }
kernel void look_up(global uchar *x, constant uchar *y) { x[get_global_id(0)] = y[x[get_global_id(0)]]; }
"""


def content(seed):
    return np.random.default_rng(seed).integers(0, 100, SIZE, np.uint8)


def read(q, memory, count=None, **options):
    host = np.zeros(memory.size if count is None else count, np.uint8)
    cl.enqueue_copy(q, host, memory, **options)
    return host


@functools.cache
def program(context):
    return cl.Program(context, SOURCE).build()


# The sub-buffers of the last call. PoCL 7 can abort if one of a plain buffer goes right after its work.
parts = []


def launch(q, name, *arguments):
    parts.extend(arguments)
    cl.Kernel(program(q.context), name)(q, (min(each.size for each in arguments),), None, *arguments).wait()


def read_rectangle(q, a, origin, region, pitches=(ROW,)):
    host = np.zeros(2 * SIZE, np.uint8)
    cl.enqueue_copy(
        q, host, a, buffer_origin=origin, host_origin=(0, 0), region=region, buffer_pitches=pitches
    )
    return host


def write_rectangle(q, a, origin, region, pitches=(ROW,)):
    host = np.arange(2 * SIZE).astype(np.uint8)
    cl.enqueue_copy(
        q, a, host, buffer_origin=origin, host_origin=(0, 0), region=region, buffer_pitches=pitches
    )


def copy_rectangle(q, target, source, to, start, region, pitches=(ROW,)):
    cl.enqueue_copy(
        q,
        target,
        source,
        dst_origin=to,
        src_origin=start,
        region=region,
        src_pitches=pitches,
        dst_pitches=pitches,
    )


def mapped(q, a, flags, offset, count):
    host, _ = cl.enqueue_map_buffer(q, a, flags, offset, (count,), np.uint8)
    seen = None if flags == cl.map_flags.WRITE_INVALIDATE_REGION else host.copy()
    if flags != cl.map_flags.READ:
        host[:] = 7
    host.base.release(q).wait()
    return seen


def to_image(q, a, offset, shape):
    image, host = cl.create_image(q.context, RW, FLOAT, shape), np.zeros(shape[::-1], np.float32)
    cl.enqueue_copy(q, image, a, offset=offset, origin=(0, 0), region=shape)
    cl.enqueue_copy(q, host, image, origin=(0, 0), region=shape)
    return host.view(np.uint8)


def from_image(q, a, offset, shape):
    image = cl.create_image(q.context, RW, FLOAT, shape)
    cl.enqueue_copy(q, image, np.full(shape[::-1], 3, np.float32), origin=(0, 0), region=shape)
    cl.enqueue_copy(q, a, image, offset=offset, origin=(0, 0), region=shape)


def image_over(q, a, width, uses=True):
    image, host = cl.create_image(q.context, RW, FLOAT, (width,), buffer=a), np.zeros(width, np.float32)
    if uses:
        cl.enqueue_copy(q, host, image, origin=(0,), region=(width,))
        cl.enqueue_copy(q, image, np.ones(10, np.float32), origin=(5,), region=(10,))
    return host.view(np.uint8), image.width, image.get_image_info(cl.image_info.BUFFER) == a


def describe(memory, parent=None):
    names = ("TYPE", "FLAGS", "SIZE", "MAP_COUNT", "CONTEXT", "OFFSET")
    below = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    is_below = below is None if parent is None else below == parent
    return (
        [memory.get_info(getattr(cl.mem_info, name)) for name in names],
        is_below,
        type(memory),
        memory.hostbuf,
    )


def part(q, a, make):
    parts.append(piece := make(a))
    seen = read(q, piece)
    cl.enqueue_fill_buffer(q, piece, np.uint8(9), 0, piece.size).wait()
    return seen, describe(piece, a)


def released_twice(q, a, b):
    extra = cl.Buffer.from_int_ptr(a.int_ptr)
    extra.release()
    extra.release()


def in_another_context(q, a, b):
    context = cl.Context([q.device])
    return read(cl.CommandQueue(context), a)


# Each takes a queue and two buffers of SIZE bytes.
CALLS = {
    "queries": lambda q, a, b: (describe(a), a == b, a == cl.Buffer.from_int_ptr(a.int_ptr)),
    "get_host_array": lambda q, a, b: a.get_host_array(SIZE, np.uint8),
    "release twice": released_twice,
    "another context": in_another_context,
    "kernel": lambda q, a, b: launch(q, "add", a, b),
    "kernel, one buffer twice": lambda q, a, b: launch(q, "add", a, a),
    "kernel, constant": lambda q, a, b: launch(q, "look_up", a, b),
    "kernel on parts": lambda q, a, b: launch(q, "add", a[1024:2048], b[2048:]),
    "array over it": lambda q, a, b: cl_array.Array(q, SIZE, np.uint8, data=a)[5:].get(),
    "copy, no size given": lambda q, a, b: cl.enqueue_copy(q, a, b),
    "copy from an offset, no size given": lambda q, a, b: cl.enqueue_copy(q, a, b, src_offset=8),
    "copy to an offset, no size given": lambda q, a, b: cl.enqueue_copy(q, a, b, dst_offset=8),
    "copy within": lambda q, a, b: cl.enqueue_copy(q, a, a, dst_offset=2000, byte_count=2000),
    "copy onto itself": lambda q, a, b: cl.enqueue_copy(q, a, a, dst_offset=8, byte_count=2000),
    "rectangle within": lambda q, a, b: copy_rectangle(q, a, a, (100, 2), (0, 2), (50, 10)),
    "migrate": lambda q, a, b: cl.enqueue_migrate_mem_objects(q, [a, b]),
    "migrate to the host": lambda q, a, b: cl.enqueue_migrate_mem_objects(
        q, [a], cl.mem_migration_flags.HOST
    ),
    "fill, misaligned": lambda q, a, b: cl.enqueue_fill_buffer(q, a, np.int32(1), 2, 8),
    "part of a part": lambda q, a, b: a[1024:][1024:].size,
    "slice with a step": lambda q, a, b: a[::2],
    "read-only part": lambda q, a, b: describe(a.get_sub_region(1024, 8, cl.mem_flags.READ_ONLY), a),
    "part with bad flags": lambda q, a, b: a.get_sub_region(0, 8, cl.mem_flags.USE_HOST_PTR).size,
    "image over it": lambda q, a, b: image_over(q, a, SIZE // 4),
    "image over some of it": lambda q, a, b: image_over(q, a, 100),
    "image over more than it": lambda q, a, b: image_over(q, a, SIZE // 4 + 1, uses=False),
}
RANGES = [
    (0, SIZE),
    (1024, 1000),
    (SIZE - 4, 4),
    (0, SIZE + 4),
    (SIZE - 4, 8),
    (SIZE, 4),
    (SIZE + 96, 4),
    (4096, 0),
]
BY_RANGE = {
    "read": lambda at, n, q, a, b: read(q, a, n, src_offset=at),
    "write": lambda at, n, q, a, b: cl.enqueue_copy(q, a, np.full(n, 5, np.uint8), dst_offset=at),
    "copy from": lambda at, n, q, a, b: cl.enqueue_copy(q, b, a, src_offset=at, byte_count=n),
    "copy to": lambda at, n, q, a, b: cl.enqueue_copy(q, a, b, dst_offset=at, byte_count=n),
    "fill": lambda at, n, q, a, b: cl.enqueue_fill_buffer(q, a, np.int32(77), at, n),
    "map to read": lambda at, n, q, a, b: mapped(q, a, cl.map_flags.READ, at, n),
    "map to write": lambda at, n, q, a, b: mapped(q, a, cl.map_flags.WRITE, at, n),
    "map to replace": lambda at, n, q, a, b: mapped(q, a, cl.map_flags.WRITE_INVALIDATE_REGION, at, n),
    "sub-region": lambda at, n, q, a, b: part(q, a, lambda whole: whole.get_sub_region(at, n)),
}
SLICES = [slice(None), slice(1024, None), slice(None, -5), slice(2048, 9999), slice(4, 8), slice(9, 9)]
RECTANGLES = [
    ((0, 0), (ROW, 20)),
    ((10, 3), (50, 17)),
    ((10, 3), (50, 18)),
    ((150, 19), (50, 1)),
    ((151, 19), (50, 1)),
    ((0, 20), (4, 1)),
    ((4, 1, 1), (8, 2, 3), (ROW, 5 * ROW)),
    ((4, 1, 1), (8, 2, 4), (ROW, 5 * ROW)),
    ((0, 0), (100, 40), (0,)),
    ((0, 0), (100, 41), (0,)),
]
IMAGES = [(0, (50, 20)), (400, (30, 30)), (404, (30, 30)), (0, (50, 21))]
BY_RECTANGLE = {
    "read": lambda shape, q, a, b: read_rectangle(q, a, *shape),
    "write": lambda shape, q, a, b: write_rectangle(q, a, *shape),
    "copy from": lambda shape, q, a, b: copy_rectangle(q, b, a, (0, 0), *shape),
    "copy to": lambda shape, q, a, b: copy_rectangle(q, a, b, shape[0], (0, 0), *shape[1:]),
}
for name, call in BY_RANGE.items():
    CALLS |= {f"{name} {each}": functools.partial(call, *each) for each in RANGES}
for name, call in BY_RECTANGLE.items():
    CALLS |= {f"{name} rectangle {each}": functools.partial(call, each) for each in RECTANGLES}
# The bad ranges that some drivers accept for a plain buffer, and then read or write out of bounds.
UNCHECKED = {
    "Intel": {f"{name} rectangle {RECTANGLES[index]}" for name in BY_RECTANGLE for index in (2, 4, 5, 7, 9)},
    "rusticl": {f"{way} an image {each}" for way in ("to", "from") for each in IMAGES[2:]},
}
for each in SLICES:
    CALLS[f"{each}"] = lambda q, a, b, each=each: part(q, a, lambda whole: whole[each])
for each in IMAGES:
    CALLS[f"to an image {each}"] = lambda q, a, b, each=each: to_image(q, a, *each)
    CALLS[f"from an image {each}"] = lambda q, a, b, each=each: from_image(q, a, *each)


def plain(q, stack):
    return cl.Buffer(q.context, RW, SIZE)


def data(q, stack):
    return stack.enter_context(devmem.alloc(SIZE, queue=q)).data


def array(q, stack):
    return cl_array.empty(q, SIZE, np.uint8).data


# The way to make a buffer, and the settings that it is made under.
MODES = {
    "data": (data, []),
    "sanitized data": (data, [devmem.sanitize]),
    "--pool": (array, [lambda: devmem.install(pool=True)]),
    "--sanitize, array": (array, [devmem.install, devmem.sanitize]),
    "--sanitize, buffer": (plain, [devmem.install, devmem.sanitize]),
    "tracked": (plain, [devmem.install]),
}


@pytest.fixture(scope="module")
def queue():
    context = cl.Context([cl.get_platforms()[0].get_devices()[0]])
    yield cl.CommandQueue(context)
    program.cache_clear()
    devmem.release_all()


def outcome(call, q, make, stack):
    """What the call returned or raised, and the bytes that it left in both buffers."""
    buffers = [make(q, stack), make(q, stack)]
    for seed, buffer in enumerate(buffers):
        cl.enqueue_copy(q, buffer, content(seed))
    try:
        result = call(q, *buffers)
    except cl.Error as error:
        result = (type(error), error.code)
    except ValueError as error:
        result = (type(error), str(error))
    contents = [read(q, each) for each in buffers]
    parts.clear()
    return [None if isinstance(result, cl.Event) else result, *contents]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CALLS)
def test_the_result_and_the_error_are_the_same(queue, name, mode, request):
    is_sanitizing = request.config.getoption("--guard-bytes")
    make, settings = MODES[mode]
    if not any(name in names and driver in queue.device.platform.name for driver, names in UNCHECKED.items()):
        expected = outcome(CALLS[name], queue, plain, None)
    elif mode == "tracked":
        pytest.skip("this driver would go out of a plain buffer's bounds")
    else:
        expected = [(cl.LogicError, cl.status_code.INVALID_VALUE), content(0), content(1)]
    with ExitStack() as stack:
        stack.enter_context(devmem.Pool(devmem.context(queue)))
        for setting in settings:
            stack.enter_context(setting())
        # These two are cached, and larger than the request. So the driver itself would accept a bad range.
        devmem.close([devmem.alloc(SIZE + 3000), devmem.alloc(SIZE + 3000)])
        before = devmem.snapshot().driver_allocs
        np.testing.assert_equal(outcome(CALLS[name], queue, make, stack), expected)
        assert devmem.snapshot().driver_allocs == before or is_sanitizing or devmem.sanitize in settings


def test_a_bad_range_is_an_error_here(queue):
    assert outcome(CALLS[f"read {(SIZE - 4, 8)}"], queue, plain, None)[0][1] == cl.status_code.INVALID_VALUE


FLAGS = ["READ_ONLY", "WRITE_ONLY", "HOST_READ_ONLY", "HOST_WRITE_ONLY", "HOST_NO_ACCESS"]
WITH_FLAGS = {
    "queries": lambda q, a: describe(a),
    "read": read,
    "write": lambda q, a: cl.enqueue_copy(q, a, content(1)) and None,
    "read a rectangle": lambda q, a: read_rectangle(q, a, (4, 2), (8, 3)),
    "slice": lambda q, a: describe(a[1024:], a),
    "part": lambda q, a: describe(a.get_sub_region(1024, 8), a),
    "wider part": lambda q, a: describe(a.get_sub_region(1024, 8, RW), a),
}


@pytest.mark.parametrize("name", WITH_FLAGS)
@pytest.mark.parametrize("flag", FLAGS)
def test_a_guarded_buffer_keeps_its_flags(queue, flag, name):
    def attempt():
        flags = getattr(cl.mem_flags, flag) | cl.mem_flags.COPY_HOST_PTR | (RW if "HOST" in flag else 0)
        buffer, copy = cl.Buffer(queue.context, flags, hostbuf=content(0)), plain(queue, None)
        try:
            result = WITH_FLAGS[name](queue, buffer)
        except cl.Error as error:
            result = error.code
        cl.enqueue_copy(queue, copy, buffer)
        return result, read(queue, copy), devmem.snapshot().live_bytes

    *expected, _ = attempt()
    with devmem.install(), devmem.sanitize():
        np.testing.assert_equal(attempt(), (*expected, 2 * SIZE))


def test_each_command_that_takes_memory_has_a_hook():
    """It fails when PyOpenCL starts to use a command that the observer does not know."""
    imported = set(re.findall(rb"clEnqueue\w+(?=\0)", Path(inspect.getfile(cl._cl)).read_bytes()))
    hooked = (Path(__file__).parents[3] / "devmem/_backends/opencl/observer/api.h").read_bytes()
    # These take no buffer of devmem's, except the last, which is an extension and so out of the observer's
    # reach.
    exempt = re.compile(rb"Marker|Barrier|WaitForEvents|SVM|GLObjects|P2PAMD")
    assert len(imported) > 20
    assert {name for name in imported if name + b"," not in hooked and not exempt.search(name)} == set()
