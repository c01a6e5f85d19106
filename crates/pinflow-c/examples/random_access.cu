// An iterative solver visits more images than fit on the GPU, in random order. They were allocated
// one by one, and are too many to pin. A feed prefetches them, and caches those that fit.
#include <cstdio>
#include <pinflow.hpp>

#include "launch.hpp"

__global__ void accumulate(const float *image, float *model, size_t pixels, float weight) {
    const size_t i = thread_index();
    if (i < pixels) model[i] += weight * image[i];
}

int main() try {
    constexpr size_t count = 200, height = 256, width = 256, pixels = height * width, epochs = 4;
    std::vector<std::vector<uint16_t>> images(count, std::vector<uint16_t>(pixels));
    std::vector<const uint16_t *> table;
    for (size_t n = 0; n < count; ++n) {
        for (size_t i = 0; i < pixels; ++i) images[n][i] = uint16_t((n * 31 + i) % 1000);
        table.push_back(images[n].data());
    }

    // The program's own stream and memory.
    cudaStream_t own_stream;
    float *own_model;
    check(cudaStreamCreate(&own_stream));
    check(cudaMalloc(&own_model, pixels * sizeof(float)));
    check(cudaMemsetAsync(own_model, 0, pixels * sizeof(float), own_stream));

    pinflow::Report report;
    {
        const auto gpu = pinflow::Device::open("cuda");
        const auto queue = pinflow::Queue::borrow(gpu, own_stream);
        pinflow::FeedOptions options;
        options.order = pinflow::Order::shuffled(7);
        options.epochs = epochs;
        options.cache = count / 2 * pixels * sizeof(float);
        const auto all = pinflow::View::of_records(table.data(), {count, height, width});
        pinflow::Feed<float> feed(gpu, all, options);

        for (const auto &batch : feed) {
            const float weight = float(batch.indices[0] % 5);
            queue.submit(batch.read(), [&](pinflow::Stream stream, auto image) {
                accumulate<<<blocks(pixels), threads, 0, stream.cuda()>>>(image.get(), own_model,
                                                                          pixels, weight);
                check(cudaGetLastError());
            });
        }
        report = feed.report();
    }

    std::vector<float> model(pixels);
    check(cudaMemcpy(model.data(), own_model, pixels * sizeof(float), cudaMemcpyDeviceToHost));
    check(cudaFree(own_model));
    check(cudaStreamDestroy(own_stream));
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
