"""PyTorch on the same card. Values are made on the host, as the stand-in's kernels compute nothing."""

import json
import re
import subprocess

import cupy
import numpy as np
import pytest
import torch

import devmem
from devmem._core.units import format_bytes
from tests import standin
from tests.marks import on_standin
from tests.support import KiB, MiB, eventually, held, python, run

pytestmark = [
    pytest.mark.only("cuda"),
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore:.*ExternalStream:DeprecationWarning"),
]


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def memory_of(tensor):
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, None)
    return cupy.cuda.MemoryPointer(memory, 0)


def test_devmem_neither_imports_nor_starts_pytorch():
    run("""
        import sys, devmem
        devmem.alloc(8).close(), devmem.snapshot(), devmem.trim()
        assert "torch" not in sys.modules
        import torch
        devmem.alloc(8).close(), devmem.snapshot(), devmem.release_all()
        assert not torch.cuda.is_initialized()
    """)


def test_snapshots_count_its_tensors_and_cache_and_trim_empties_that():
    before = devmem.snapshot()
    kept, _ = empty(20 * MiB), empty(40 * MiB).numel()
    change = devmem.snapshot() - before
    assert (change.library_bytes, change.library_cached_bytes) == (kept.nbytes, 40 * MiB)
    in_use = format_bytes(before.library_bytes + kept.nbytes)
    assert f"{in_use} is in use in PyTorch's pool" in devmem.why() and "empty_cache()" in devmem.why()
    assert devmem.trim() == 40 * MiB and devmem.snapshot().library_cached_bytes == 0


def test_a_program_without_cupy_is_measured_and_trimmed():
    run("""
        import sys, devmem, torch
        torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
        assert devmem.snapshot().devices["cuda:0"].library_cached_bytes == 40 << 20
        assert devmem.trim() == 40 << 20 and "cupy" not in sys.modules
    """)


@on_standin
@pytest.mark.usefixtures("small_card")
def test_its_cache_is_emptied_before_devmem_or_cupy_gives_up():
    empty(200 * MiB)
    devmem.alloc(200 * MiB).close()
    devmem.trim()
    empty(200 * MiB)
    assert cupy.empty(200 * MiB, np.uint8).nbytes == 200 * MiB
    devmem.trim()
    kept = empty(200 * MiB)
    with pytest.raises(devmem.OutOfMemoryError, match=r"PyTorch holds 200\.0 MiB and caches 0 B"):
        devmem.alloc(kept.nbytes)


@on_standin
@pytest.mark.usefixtures("small_card")
def test_when_pytorch_runs_out_a_trim_lets_it_try_again():
    devmem.alloc(200 * MiB).close()
    with pytest.raises(torch.OutOfMemoryError):
        empty(200 * MiB)
    devmem.trim()
    assert empty(200 * MiB).nbytes == 200 * MiB


def test_from_dlpack_is_ordered_both_ways_on_a_side_stream(rig):
    own, side = rig.queue(), torch.cuda.Stream()
    with own, devmem.zeros(KiB, np.uint8) as buf:
        rig.write_late(own, buf.data, 5, KiB)
        with torch.cuda.stream(side):
            tensor = torch.from_dlpack(buf)
            assert (tensor.cpu() == 5).all()
        rig.write_late(cupy.cuda.ExternalStream(side.cuda_stream), buf.data, 6, KiB)
        assert (buf.get() == 6).all()
        release = rig.write_late(cupy.cuda.ExternalStream(side.cuda_stream), buf.data, 0xEE, KiB)
        del tensor
    with own, devmem.to_device(np.ones(KiB, np.uint8)) as new:
        release()
        side.synchronize()
        assert (new.get() == 1).all()


@on_standin
def test_its_own_streams_are_waited_for_on_the_device():
    side = torch.cuda.Stream()
    with devmem.alloc(KiB) as buf:
        with torch.cuda.stream(side):
            tensor = torch.from_dlpack(buf)
        before = standin.counters().syncs
        buf.fill(3)
        assert standin.counters().syncs == before and (buf.get() == 3).all() and tensor.numel() == KiB


def test_copy_from_a_tensor_is_ordered_both_ways_on_a_side_stream(rig):
    own, side = rig.queue(), torch.cuda.Stream()
    theirs = cupy.cuda.ExternalStream(side.cuda_stream)
    with devmem.alloc(KiB, queue=own) as buf, torch.cuda.stream(side):
        tensor = torch.zeros(KiB, dtype=torch.uint8).cuda()
        rig.write_late(theirs, memory_of(tensor), 5, KiB)
        buf.copy_from(tensor)
        assert (buf.get() == 5).all()
        rig.write_late(own, buf.data, 0, KiB)
        buf.copy_from(tensor)
        rig.write(theirs, memory_of(tensor), 9, KiB)
        side.synchronize()
        assert (buf.get() == 5).all()


def test_tensors_of_any_kind_are_copied_or_refused_clearly():
    host = torch.arange(6.0).reshape(2, 3)
    for tensor in (host.cuda().requires_grad_(), host.cuda()[1], host.cuda()[:0], host.bool().cuda(), host):
        with devmem.to_device(tensor) as buf:
            assert buf.get().tolist() == tensor.detach().cpu().tolist()
    with pytest.raises(TypeError, match=r"no dtype for torch\.bfloat16"):
        devmem.to_device(host.bfloat16().cuda())


def test_its_graphs_record_existing_buffers_and_refuse_new_ones():
    graph, tensor = torch.cuda.CUDAGraph(), torch.tensor([1.0, 2.0]).cuda()
    with devmem.zeros(2, np.float32) as buf, devmem.zeros(2, np.float32) as filled:
        dropped = devmem.alloc(4 * MiB)
        with torch.cuda.graph(graph):
            buf.copy_from(tensor)
            filled.fill(1.5)
            assert torch.from_dlpack(dropped).numel() == 4 * MiB
            dropped.close()
            devmem.trim()
            with pytest.raises(devmem.DevmemError, match="CUDA graph"):
                devmem.alloc(KiB)
        tensor.copy_(torch.tensor([3.0, 4.0]))
        graph.replay()
        assert buf.get().tolist() == [3, 4] and filled.get().tolist() == [1.5, 1.5]


def test_its_graph_keeps_a_buffer_that_it_knows_only_as_a_tensor():
    graph, source = torch.cuda.CUDAGraph(), torch.full((KiB,), 7, dtype=torch.uint8).cuda()
    with devmem.alloc(KiB) as old:
        tensor = torch.from_dlpack(old)
        with torch.cuda.graph(graph):
            tensor.copy_(source)
        del tensor
    torch.cuda.synchronize()
    with devmem.to_device(np.ones(KiB, np.uint8)) as new:
        graph.replay()
        assert (new.get() == 1).all() and held() == (KiB, KiB) and "a CUDA graph" in devmem.why()
    del graph
    assert eventually(lambda: held() == (0, 0))


def test_pinned_memory_is_not_reused_under_its_copy(rig):
    side, targets = torch.cuda.Stream(), [empty(KiB) for _ in range(2)]
    rig.write_late(cupy.cuda.ExternalStream(side.cuda_stream), memory_of(targets[0]), 0, 1)
    for number, target in enumerate(targets, 1):
        with devmem.pinned(KiB) as host, torch.cuda.stream(side):
            host.array[:] = number
            target.copy_(torch.from_numpy(host.array), non_blocking=True)
    side.synchronize()
    assert [int(each.cpu()[0]) for each in targets] == [1, 2]


# It gives addresses and no memory, as the test runs no kernel.
PLUGIN = """
static long next = 1L << 40;
void *take(long size, int device, void *stream) { return (void *)(next += size); }
void give(void *address, long size, int device, void *stream) {}
"""


def test_a_pluggable_allocator_disturbs_nothing(tmp_path):
    library = tmp_path / "plugin.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=PLUGIN, text=True, check=True)
    run(f"""
        import os, cupy, devmem, pytest

        def task():
            import torch
            if not torch.cuda.is_initialized():
                plugged = torch.cuda.memory.CUDAPluggableAllocator({str(library)!r}, "take", "give")
                torch.cuda.memory.change_current_allocator(plugged)
            torch.empty(1024, device="cuda")
            return os.getpid()

        task()
        devmem.alloc(4 << 20).close()
        assert devmem.trim() == 4 << 20
        total = devmem.context().device.total_bytes
        with devmem.alloc(total // 2), pytest.raises(devmem.OutOfMemoryError):
            devmem.alloc(total * 3 // 4)
        with devmem.Workers(max_growth="1GiB") as workers:
            assert len({{workers.submit(task).result() for _ in range(3)}}) == 1
    """)


LOOP = """\
import time, torch
def main():
    kept = []
    for step in range(60):
        scratch = torch.empty(8 << 20, device="cuda"); time.sleep(0.01)
        {keep}(torch.empty(1 << 18, device="cuda"))
main()
"""


def examine(tmp_path, program):
    (tmp_path / "train.py").write_text(program)
    result = python("-m", "devmem", "run", "--fail-on-leak", "--json", "run.json", "train.py", cwd=tmp_path)
    return result, json.loads((tmp_path / "run.json").read_text())["run"]["findings"]


@pytest.mark.parametrize("leaks", [True, False])
def test_devmem_run_names_the_variable_that_keeps_tensors(tmp_path, leaks):
    result, findings = examine(tmp_path, LOOP.format(keep="kept.append" if leaks else "id"))
    assert (result.returncode, [(each["kind"], each["line"]) for each in findings]) == (
        leaks,
        [("growth", 6)] * leaks,
    )
    assert all(
        "`kept`, a local of main()" in each["text"] and "py:5" not in each["text"] for each in findings
    )
    assert "cached by PyTorch" in result.stderr


@pytest.mark.parametrize("flag", ["--limit=1GiB", "--sanitize"])
def test_a_flag_that_cannot_reach_its_tensors_says_so(launch, flag):
    result = launch("import torch\nx = torch.empty(1 << 20, device='cuda')", flag)
    assert "no leak found" not in result.stderr and re.search("Not checked: .*PyTorch's", result.stderr)


def test_loading_a_model_is_no_leak(tmp_path):
    result, findings = examine(
        tmp_path,
        "import time, torch\nmodel = torch.nn.ParameterList()\nfor _ in range(60):\n"
        "    model.append(torch.empty(1 << 18, device='cuda')); time.sleep(0.01)",
    )
    assert (result.returncode, findings) == (0, [])


def test_a_tensor_that_keeps_cupys_array_is_named_as_its_holder(tmp_path):
    _, (found,) = examine(
        tmp_path,
        "import cupy, torch\nkept = []\nfor _ in range(60):\n"
        "    latest = cupy.empty(1 << 20, 'u1'); kept.append(torch.from_dlpack(latest))",
    )
    assert "DLPack consumers in `kept`" in found["text"]


@pytest.mark.skipif(not standin.loaded(), reason="makes the card small")
@pytest.mark.parametrize(("order", "fix"), [(1, "free_all_blocks()"), (-1, "torch.cuda.empty_cache()")])
def test_one_librarys_cache_is_named_when_the_other_runs_out(tmp_path, order, fix):
    requests = ["cupy.empty(160 << 20, 'u1')", "torch.empty(40 << 20, device='cuda')"][::order]
    start = "import cupy, torch; from tests import standin; standin.set_capacity(256 << 20)"
    _, (found,) = examine(tmp_path, "\n".join([start, *requests]))
    _, cause, advice = found["text"].split("\n")[:3]
    assert "160.0 MiB was only in the cache" in cause and fix in advice


def test_the_checks_see_tensors():
    kept = [empty(KiB)]
    with devmem.no_leaks():
        empty(MiB)
    with pytest.raises(devmem.LeakError, match="1 tensor held by `kept`"), devmem.no_leaks():
        kept.append(empty(MiB))
    with pytest.raises(devmem.LeakError, match="tensors held by `kept`"):
        for _ in devmem.watch(range(9), max_growth=2 * MiB):
            kept.append(empty(MiB))
