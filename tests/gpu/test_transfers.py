"""Transfers overlap with kernels where they may, and wait for them where they must."""

import numpy as np

import devmem
from tests.gpu.hardware import ON_CUDA, add, busy, needs_gpu
from tests.support import MiB, eventually

pytestmark = ON_CUDA


def test_transfers_on_their_own_stream_finish_while_a_kernel_runs(rig):
    computing, copying = rig.queue(), rig.queue()
    with copying, devmem.scope():
        buf, sent, received = devmem.alloc(16 * MiB), devmem.pinned(16 * MiB), devmem.pinned(16 * MiB)
        sent.array[:], received.array[:] = 7, 0
        with busy(computing):
            later = computing.record()
            buf.set_async(sent)
            transfer = buf.get_async(out=received)
            assert eventually(lambda: transfer.done) and not later.done
            assert (received.array == 7).all()


def test_a_download_on_another_stream_waits_for_the_buffers_work_and_the_host_does_not(rig):
    computing, copying = rig.queue(), rig.queue()
    with computing, devmem.zeros(MiB, np.uint8) as buf, devmem.pinned(MiB) as host:
        host.array[:] = 0
        with busy(computing):
            buf.fill(7)
            transfer = buf.get_async(out=host, queue=copying)
            assert not transfer.done and not host.array.any()
        assert (transfer.wait() == 7).all()


@needs_gpu
def test_kernels_see_each_batch_whole_while_the_next_is_uploaded():
    data = np.arange(4 * MiB, dtype=np.float32).reshape(64, -1)
    results = []
    for batch in devmem.batches(data, 4):
        add(batch, 1)
        results.append(batch.array.copy())
    assert np.array_equal(np.concatenate([each.get() for each in results]), data + 1)
