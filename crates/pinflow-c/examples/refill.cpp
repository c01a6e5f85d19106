// Upload, kernel, download, again and again. When may the input be refilled, and the output read?
// Whenever you have them.
#include <cstdio>

#include "portable.hpp"

KERNEL(
    scale, (GLOBAL const float *x, GLOBAL float *y) { y[THREAD] = 2 * x[THREAD] + 1; });

constexpr size_t length = 1 << 20, rounds = 20;

float sample(size_t round, size_t i) { return float(round * 1000 + i % 1000); }

template <class Floats> void produce(size_t round, Floats &input) {
    for (size_t i = 0; i < length; ++i) input[i] = sample(round, i);
}

template <class Floats> void consume(size_t round, const Floats &output) {
    for (size_t i = 0; i < length; ++i) {
        if (output[i] != 2 * sample(round, i) + 1) throw std::runtime_error("a result is wrong");
    }
}

// In ordinary memory. `push` returns once it has read the input, and `take` once it has written.
template <class Scale> void with_frames(const pinflow::Device &gpu, const Scale &kernel) {
    auto frames = pinflow::Pipeline(gpu).result<float>(length).start<float>(
        length, [&](const pinflow::Step &step) {
            kernel.run(step.stream(), length, step.input<float>(), step.output<float>());
        });
    std::vector<float> input(length), output(length);
    size_t done = 0;
    for (size_t round = 0; round < rounds; ++round) {
        produce(round, input);
        frames.push(input);
        while (frames.try_take(output)) consume(done++, output);
    }
    while (frames.take(output)) consume(done++, output);
    if (frames.finish().records != done) throw std::runtime_error("a result is missing");
}

// In pinned memory. A transfer takes its buffer, and only `wait` gives it back.
template <class Scale> void with_pinned(const pinflow::Device &gpu, const Scale &kernel) {
    const pinflow::Queue queue(gpu);
    pinflow::Buffer<float> x(gpu, length), y(gpu, length);
    pinflow::Pending upload(pinflow::Pinned<float>(gpu, length));
    pinflow::Pending download(pinflow::Pinned<float>(gpu, length));

    for (size_t round = 0; round < rounds; ++round) {
        auto input = upload.wait(); // The last round's kernel and download may still be running.
        produce(round, input);
        upload = x.start_upload(std::move(input));
        queue.submit(x.read(), y.overwrite(),
                     [&](auto stream, auto in, auto out) { kernel.run(stream, length, in, out); });
        auto output = download.wait();
        if (round > 0) consume(round - 1, output);
        download = y.start_download(std::move(output));
    }
    consume(rounds - 1, download.wait());
}

int main() try {
    const Kernel kernel(scale);
    const auto gpu = kernel.device();
    with_frames(gpu, kernel);
    with_pinned(gpu, kernel);
    std::printf("%zu rounds: correct\n", rounds);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
