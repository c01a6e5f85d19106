// Each round the GPU overwrites an array and the CPU reads it. On a card with its own memory that
// is one download a round and no upload. Where memory is shared, nothing moves at all.
//
// nvcc builds this for CUDA, and any other compiler for OpenCL. Only the launch differs.
#include <cstdio>
#include <pinflow.hpp>

#include "launch.hpp"

#ifdef __CUDACC__

__global__ void render(float *image, size_t count, float time) {
    const size_t i = thread_index();
    if (i < count) image[i] = time + float(i % 1000);
}

struct Renderer {
    pinflow::Device device() const { return pinflow::Device::open("cuda"); }

    void run(pinflow::Stream stream, pinflow::DevicePtr<float> image, float time) const {
        const size_t count = image.size();
        render<<<blocks(count), threads, 0, stream.cuda()>>>(image.get(), count, time);
        check(cudaGetLastError());
    }
};

#else

struct Renderer {
    own_opencl own = own_opencl_open("kernel void render(global float *image, float time) {"
                                     "    image[get_global_id(0)] = time + get_global_id(0) % 1000;"
                                     "}",
                                     "render");
    ~Renderer() { own_opencl_close(&own); }

    pinflow::Device device() const {
        return pinflow::Device::borrow_opencl(own.context, own.device);
    }

    void run(pinflow::Stream stream, pinflow::DevicePtr<float> image, float time) const {
        launch(stream.opencl(), own.kernel, image.size(), image.opencl(), time);
    }
};

#endif

int main() try {
    constexpr size_t size = 1 << 20, rounds = 10;
    const Renderer renderer;
    const auto gpu = renderer.device();
    const pinflow::Queue queue(gpu);
    pinflow::Shared<float> image(gpu, size);

    for (size_t round = 0; round < rounds; ++round) {
        queue.submit(image.overwrite(),
                     [&](auto stream, auto pixels) { renderer.run(stream, pixels, float(round)); });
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
