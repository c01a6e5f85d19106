// Upload, kernel, download, again and again. When may the input be refilled, and the output read?
// When you have them: a transfer takes its buffer, and only `wait` gives it back.
#include <cstdio>
#include <pinflow.hpp>

#include "launch.hpp"

__global__ void scale(const float *x, float *y, size_t count) {
    const size_t i = thread_index();
    if (i < count) y[i] = 2 * x[i] + 1;
}

constexpr size_t size = 1 << 20, rounds = 20;

float sample(size_t round, size_t i) { return float(round * 1000 + i % 1000); }

void produce(size_t round, pinflow::Pinned<float> &input) {
    for (size_t i = 0; i < size; ++i) input[i] = sample(round, i);
}

void consume(size_t round, const pinflow::Pinned<float> &output) {
    for (size_t i = 0; i < size; ++i) {
        if (output[i] != 2 * sample(round, i) + 1) throw std::runtime_error("a result is wrong");
    }
}

int main() try {
    const auto gpu = pinflow::Device::open("cuda");
    const pinflow::Queue queue(gpu);
    pinflow::Buffer<float> x(gpu, size), y(gpu, size);
    pinflow::Pending upload(pinflow::Pinned<float>(gpu, size));
    pinflow::Pending download(pinflow::Pinned<float>(gpu, size));

    for (size_t round = 0; round < rounds; ++round) {
        auto input = upload.wait(); // The last round's kernel and download may still be running.
        produce(round, input);
        upload = x.start_upload(std::move(input));
        queue.submit(x.read(), y.overwrite(), [](auto stream, auto in, auto out) {
            scale<<<blocks(size), threads, 0, stream.cuda()>>>(in.get(), out.get(), size);
            check(cudaGetLastError());
        });
        auto output = download.wait();
        if (round > 0) consume(round - 1, output);
        download = y.start_download(std::move(output));
    }
    consume(rounds - 1, download.wait());
    std::printf("%zu rounds: correct\n", rounds);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
