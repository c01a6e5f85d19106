// An iterative solver visits more images than fit on the GPU, in random order. They were allocated
// one by one, and are too many to pin. A feed prefetches them, and caches those that fit.
#include <cstdio>

#include "portable.hpp"

KERNEL(
    accumulate, (GLOBAL const float *image, GLOBAL float *model, float weight) {
        model[THREAD] += weight * image[THREAD];
    });

int main() try {
    constexpr size_t count = 200, height = 256, width = 256, pixels = height * width, epochs = 4;
    std::vector<std::vector<uint16_t>> images(count, std::vector<uint16_t>(pixels));
    std::vector<const uint16_t *> table;
    for (size_t n = 0; n < count; ++n) {
        for (size_t i = 0; i < pixels; ++i) images[n][i] = uint16_t((n * 31 + i) % 1000);
        table.push_back(images[n].data());
    }

    const Kernel kernel(accumulate);
    const auto gpu = kernel.device();
    const pinflow::Queue queue(gpu);
    std::vector<float> model(pixels);
    pinflow::Buffer<float> sums(gpu, pixels);
    sums.upload(model);

    pinflow::FeedOptions options;
    options.order = pinflow::Order::shuffled(7);
    options.epochs = epochs;
    options.cache = count / 2 * pixels * sizeof(float);
    pinflow::Feed<float> feed(gpu, pinflow::View::of_records(table.data(), {count, height, width}),
                              options);
    for (const auto &batch : feed) {
        const auto weight = float(batch.indices[0] % 5);
        queue.submit(batch.read(), sums.write(), [&](auto stream, auto image, auto to) {
            kernel.run(stream, pixels, image, to, weight);
        });
    }
    const auto report = feed.report();

    sums.download(model);
    for (size_t i = 0; i < pixels; ++i) {
        size_t expected = 0;
        for (size_t n = 0; n < count; ++n) expected += epochs * (n % 5) * images[n][i];
        if (model[i] != float(expected)) throw std::runtime_error("the model is wrong");
    }
    std::printf("%zu visits, %zu from the cache, the others %s: correct\n", report.records,
                report.cache_hits, report.route);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
