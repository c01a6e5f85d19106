// A vector that the CPU and an OpenCL GPU both use, with no copy where the device allows that.
#include <cstdio>
#include <pinflow.hpp>

#include "launch.hpp"

struct Particle {
    float position, speed;
};

constexpr const char *source = R"(
kernel void advance(global float2 *particles) {
    particles[get_global_id(0)].x += particles[get_global_id(0)].y;
})";
constexpr size_t count = 100'000, rounds = 5;

template <class Particles> void speed_up(Particles &&particles) {
    for (auto &particle : particles) particle.speed += 1;
}

template <class Particles> void verify(const Particles &particles) {
    constexpr size_t travelled = rounds * (rounds + 1) / 2;
    for (size_t i = 0; i < count; ++i) {
        if (particles[i].position != float(i + travelled)) throw std::runtime_error("wrong place");
    }
}

// A real std::vector at one address. It needs memory that is coherent without mapping.
template <class Advance>
void with_std_vector(const pinflow::Device &gpu, const pinflow::Queue &queue, Advance advance) {
    pinflow::SharedVector<Particle> particles(gpu);
    particles.reserve(count);
    for (size_t i = 0; i < count; ++i) particles.push_back({float(i), 0});
    for (size_t round = 0; round < rounds; ++round) {
        speed_up(particles);
        queue.submit(pinflow::write(particles), advance);
        pinflow::wait(particles);
    }
    verify(particles);
    std::printf("std::vector at %p: correct\n", static_cast<void *>(particles.data()));
}

// The same on every device. The CPU asks for its turn, which maps or copies if it has to.
template <class Advance>
void with_shared(const pinflow::Device &gpu, const pinflow::Queue &queue, Advance advance) {
    pinflow::Shared<Particle> particles(gpu);
    for (size_t i = 0; i < count; ++i) particles.push_back({float(i), 0});
    for (size_t round = 0; round < rounds; ++round) {
        speed_up(particles.host_mut());
        queue.submit(particles.write(), advance);
    }
    verify(particles.host());
    const auto info = particles.info();
    std::printf("pinflow::Shared in %s, because %s: correct\n", info.placement, info.reason);
}

int main() try {
    const own_opencl own = own_opencl_open(source, "advance");
    {
        const auto gpu = pinflow::Device::borrow_opencl(own.context, own.device);
        const auto queue = pinflow::Queue::borrow(gpu, own.queue);
        const auto advance = [&](pinflow::Stream stream, pinflow::DevicePtr<Particle> particles) {
            launch(stream.opencl(), own.kernel, particles.size(), particles.opencl());
        };
        with_shared(gpu, queue, advance);
        try {
            with_std_vector(gpu, queue, advance);
        } catch (const pinflow::Error &error) {
            if (error.status() != PINFLOW_UNSUPPORTED) throw;
            std::printf("%s\n", error.what());
        }
    }
    own_opencl_close(&own);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
