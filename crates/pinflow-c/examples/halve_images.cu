// The program of docs/write-a-cpp-loop.md: a stack of images goes through one CUDA kernel.
#include <cstdio>
#include <pinflow.hpp>
#include <vector>

__global__ void halve(const float *in, float *out, size_t count) {
    const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (i < count) out[i] = in[i] / 2;
}

int main() try {
    const size_t count = 200, pixels = 512 * 512;
    std::vector<double> images(count * pixels);
    for (size_t i = 0; i < images.size(); ++i) images[i] = double(i % 1001);
    std::vector<float> results(images.size());

    const auto step = [](const pinflow::Step &chunk) {
        const auto in = chunk.input<float>();
        const auto out = chunk.output<float>();
        const auto blocks = unsigned((in.size() + 255) / 256);
        halve<<<blocks, 256, 0, chunk.stream().cuda()>>>(in.get(), out.get(), in.size());
    };
    const auto gpu = pinflow::Device::open("cuda");
    const auto report = pinflow::Pipeline(gpu)
                            .input_as<float>(pinflow::View(images).shaped({count, pixels}))
                            .output(pinflow::ViewMut(results).shaped({count, pixels}))
                            .run(step);

    for (size_t i = 0; i < images.size(); ++i) {
        if (results[i] != images[i] / 2) throw std::runtime_error("a result is wrong");
    }
    std::printf("%zu images in %.3f s. Bottleneck: %s\n", report.records, report.seconds,
                report.bottleneck);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
