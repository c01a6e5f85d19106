// Projections arrive one call at a time, as doubles, each with its 3 x 4 matrix. They cross as
// floats, and a kernel that is written for one projection adds each to the volume.
#include <cstdio>

#include "portable.hpp"

// A cube of 32 voxels a side, and the nearest pixel of a detector that is 64 wide.
KERNEL(
    backproject, (GLOBAL const float *view, GLOBAL const float *a, GLOBAL float *volume) {
        const float x = THREAD % 32, y = THREAD / 32 % 32, z = THREAD / 1024;
        const float w = a[8] * x + a[9] * y + a[10] * z + a[11];
        const int u = (a[0] * x + a[1] * y + a[2] * z + a[3]) / w + 0.25f;
        const int v = (a[4] * x + a[5] * y + a[6] * z + a[7]) / w + 0.25f;
        volume[THREAD] += view[v * 64 + u] / (w * w);
    });

constexpr size_t side = 32, voxels = side * side * side, width = 64, views = 30;

double measure(size_t view, size_t u, size_t v) { return double((view * 7 + u + 3 * v) % 100); }

int main() try {
    const Kernel kernel(backproject);
    const auto gpu = kernel.device();
    std::vector<float> result(voxels);
    pinflow::Buffer<float> volume(gpu, voxels);
    volume.upload(result);

    auto frames = pinflow::Pipeline(gpu).pushed<float>(12).start<float>(
        width * width, [&](const pinflow::Step &step) {
            step.submit(volume.write(), [&](auto stream, auto sums) {
                kernel.run(stream, voxels, step.input<float>(0), step.input<float>(1), sums);
            });
        });
    std::vector<double> projection(width * width);
    for (size_t view = 0; view < views; ++view) {
        // Voxel (x, y, z) falls on pixel (x + view, y + z).
        const std::array<double, 12> matrix{1, 0, 0, double(view), 0, 1, 1, 0, 0, 0, 0, 1};
        for (size_t i = 0; i < projection.size(); ++i)
            projection[i] = measure(view, i % width, i / width);
        frames.push(projection, matrix); // Both may change as soon as this returns.
    }
    const auto report = frames.finish();

    volume.download(result);
    for (size_t i = 0; i < voxels; ++i) {
        const size_t x = i % side, y = i / side % side, z = i / side / side;
        double expected = 0;
        for (size_t view = 0; view < views; ++view) expected += measure(view, x + view, y + z);
        if (std::abs(result[i] - expected) > 0.01) throw std::runtime_error("a voxel is wrong");
    }
    std::printf("%zu views, in %zu bytes of device memory: correct\n", report.records,
                report.peak_device_bytes);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
