// Each round the GPU overwrites an array and the CPU reads it. On a card with its own memory that
// is one download a round and no upload. Where memory is shared, nothing moves at all.
#include <cstdio>

#include "portable.hpp"

KERNEL(
    render, (GLOBAL float *image, float time) { image[THREAD] = time + THREAD % 1000; });

int main() try {
    constexpr size_t size = 1 << 20, rounds = 10;
    const Kernel kernel(render);
    const auto gpu = kernel.device();
    const pinflow::Queue queue(gpu);
    pinflow::Shared<float> image(gpu, size);

    for (size_t round = 0; round < rounds; ++round) {
        queue.submit(image.overwrite(), [&](auto stream, auto pixels) {
            kernel.run(stream, size, pixels, float(round));
        });
        const auto pixels = image.host();
        for (size_t i = 0; i < size; ++i) {
            if (pixels[i] != float(round + i % 1000)) throw std::runtime_error("a pixel is wrong");
        }
    }

    const auto device = gpu.info();
    const size_t needed = image.info().zero_copy ? 0 : rounds * size * sizeof(float);
    if (device.bytes_uploaded != 0 || device.bytes_downloaded != needed) {
        throw std::runtime_error("other bytes moved than were needed");
    }
    std::printf("%s, in %s: 0 bytes up, %zu down: correct\n", device.name, image.info().placement,
                needed);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
