"""Blurs images of several sizes, with a cache of the two most recent plans. Each plan owns its buffers."""

import numpy as np
from portable import build

import devmem

TAPS = np.float32([1, 4, 6, 4, 1]) / 16
SOURCE = """
// Blurs along one axis. `step` is the distance between neighbours on it, and `length` their number.
KERNEL void blur(GLOBAL const float *in, GLOBAL float *out, GLOBAL const float *taps,
                 int count, int step, int length) {
    if (INDEX >= count) return;
    int at = INDEX / step % length;
    float sum = 0;
    for (int k = -2; k <= 2; k++)
        if (at + k >= 0 && at + k < length) sum += taps[k + 2] * in[INDEX + k * step];
    out[INDEX] = sum;
}"""
events = []


class Plan(devmem.Record):
    """What blurring one size of image needs."""

    def __init__(self, launch, shape):
        self.launch = launch
        self.taps = devmem.to_device(TAPS).detach()  # A cached plan outlives the scope of its first caller.
        self.halfway = devmem.alloc(shape, np.float32).detach()
        events.append("built")

    def run(self, image, out):
        rows, columns = image.shape
        for source, target, step, length in [
            (image, self.halfway, 1, columns),
            (self.halfway, out, columns, rows),
        ]:
            sizes = np.int32([image.size, step, length])
            self.launch(image.size, source.data, target.data, self.taps.data, *sizes)

    def close(self):
        events.append("closed")
        super().close()


class Blur(devmem.Record):
    plans: devmem.Owned[dict[tuple[int, int], Plan]]

    def __init__(self):
        self.launch = build("blur", SOURCE)
        self.plans = {}

    def plan_for(self, shape):
        plan = self.plans.pop(shape, None) or Plan(self.launch, shape)
        self.plans[shape] = plan
        if len(self.plans) > 2:
            self.plans.pop(next(iter(self.plans))).close()
        return plan

    @devmem.scoped
    def start(self, host):
        """Both buffers close on return. The transfer holds what it still needs."""
        image, out = devmem.to_device(host), devmem.alloc(host.shape, np.float32)
        self.plan_for(host.shape).run(image, out)
        return out.get_async()


@devmem.scoped
def blur_all(images):
    blur = devmem.use(Blur())
    transfers = [blur.start(image) for image in images]
    return [transfer.wait() for transfer in transfers]


def blur_with_numpy(image):
    for axis in (1, 0):
        image = np.apply_along_axis(np.convolve, axis, image, TAPS, "same")
    return image


rng = np.random.default_rng(0)
shapes = [(48, 64), (48, 64), (30, 30), (48, 64), (90, 17), (90, 17), (30, 30), (30, 30)] + [(48, 64)] * 4
images = [rng.random(shape, np.float32) for shape in shapes]
results = blur_all(images)

assert all(
    np.allclose(ours, blur_with_numpy(image), atol=1e-5) for ours, image in zip(results, images, strict=True)
)
print(f"{len(results)} images, {events.count('built')} plans built, {events.count('closed')} closed")
print(f"They match NumPy, with {devmem.snapshot().live_bytes} bytes still live")
