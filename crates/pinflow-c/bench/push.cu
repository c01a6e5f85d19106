// Times 496 pushed projections of doubles into 512^3, against the same kernels on their own.
// pinflow-ct's texture kernel stands for the user's. bench/run.py builds and runs it.
#include <pinflow.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

#include "../examples/launch.hpp"
#include "measure.hpp"

#define TEXTURE
#include "../../pinflow/src/kernels/prelude.h"

#include "../../pinflow-ct/kernels/backproject.cu"

constexpr int views = 496, width = 1248, height = 960, side = 512, most_in_launch = 32;
constexpr size_t pixels = size_t{width} * height, voxels = size_t{side} * side * side;

using Matrix = std::array<double, 12>;

/// RabbitCT's circle, for coordinates that count from the middles of the volume and the view.
Matrix matrix_of(int view) {
    const double angle = (view + 0.5) * 198.4 * M_PI / 180 / views;
    const double sine = std::sin(angle), cosine = std::cos(angle);
    const double depth = 0.5 / 745, zoom = 1196 / 0.308 * depth;
    return {-sine * zoom, cosine * zoom, 0, 0, 0, 0, zoom, 0, -cosine * depth, -sine * depth, 0, 1};
}

float *on_device(const std::vector<float> &values) {
    float *memory;
    check(cudaMalloc(&memory, values.size() * sizeof(float)));
    check(cudaMemcpy(memory, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
    return memory;
}

/// The user's side of the job. It lives as long as the program.
class Reconstruction {
public:
    Reconstruction() {
        check(cudaMalloc(&volume_, voxels * sizeof(float)));
        const auto channel = cudaCreateChannelDesc<float>();
        const auto extent = make_cudaExtent(width, height, most_in_launch);
        check(cudaMalloc3DArray(&layers_, &channel, extent, cudaArrayLayered));
        cudaResourceDesc resource{};
        resource.resType = cudaResourceTypeArray;
        resource.res.array.array = layers_;
        cudaTextureDesc sampling{};
        sampling.addressMode[0] = sampling.addressMode[1] = cudaAddressModeBorder;
        sampling.filterMode = cudaFilterModeLinear;
        check(cudaCreateTextureObject(&texture_, &resource, &sampling, nullptr));
    }

    void load(cudaStream_t stream, float *projections, int count) {
        cudaMemcpy3DParms copy{};
        copy.srcPtr = make_cudaPitchedPtr(projections, width * sizeof(float), width, height);
        copy.dstArray = layers_;
        copy.extent = make_cudaExtent(width, height, count);
        copy.kind = cudaMemcpyDeviceToDevice;
        check(cudaMemcpy3DAsync(&copy, stream));
    }

    void add(cudaStream_t stream, const float *matrices, int count) {
        const dim3 grid(side / TILE_X, side / TILE_Y, side / DEPTH);
        const Launch launch{side, side, side, width, height, 0, count, 0, side, IN_PLACE, 0};
        backproject<<<grid, TILE_X * TILE_Y, 0, stream>>>(
            volume_, volume_, texture_, reinterpret_cast<const float4 *>(matrices), launch);
        check(cudaGetLastError());
    }

    /// Times a job until the GPU is idle. Each run starts from a cleared volume.
    template <class Job> Measurement time(Job job) {
        const auto clear = [&] {
            check(cudaMemset(volume_, 0, voxels * sizeof(float)));
            check(cudaDeviceSynchronize());
        };
        return measure(views * pixels * sizeof(float), 3, clear, [&] {
            job();
            check(cudaDeviceSynchronize());
        });
    }

    std::vector<float> middle_slice() const {
        std::vector<float> slice(voxels / side);
        check(cudaMemcpy(slice.data(), volume_ + voxels / 2, slice.size() * sizeof(float),
                         cudaMemcpyDeviceToHost));
        return slice;
    }

private:
    float *volume_;
    cudaArray_t layers_;
    cudaTextureObject_t texture_;
};

int main() try {
    const auto gpu = pinflow::Device::open("cuda");
    Reconstruction scan;
    std::vector<Matrix> matrices;
    std::vector<float> flat;
    for (int view = 0; view < views; ++view) {
        matrices.push_back(matrix_of(view));
        flat.insert(flat.end(), matrices.back().begin(), matrices.back().end());
    }
    const float *resident_matrices = on_device(flat);
    float *resident_views = on_device(std::vector<float>(most_in_launch * pixels, 1));
    // One buffer stays in the CPU's cache. 128 of them, 1.2 GB, do not.
    const std::vector<double> projections(128 * pixels, 1);

    for (const int chunk : {1, 16, most_in_launch}) {
        scan.load(nullptr, resident_views, chunk);
        const Measurement alone = scan.time([&] {
            for (int view = 0; view < views; view += chunk)
                scan.add(nullptr, resident_matrices + 12 * view, std::min(chunk, views - view));
        });
        const auto expected = scan.middle_slice();
        const auto step = [&](const pinflow::Step &arrived) {
            const int count = int(arrived.records());
            scan.load(arrived.stream().cuda(), arrived.input<float>(0).get(), count);
            scan.add(arrived.stream().cuda(), arrived.input<float>(1).get(), count);
        };
        for (const int buffers : {1, 128}) {
            gpu.trim();
            const Measurement pushed = scan.time([&] {
                auto frames = pinflow::Pipeline(gpu).pushed<float>(12).chunk(chunk).start<float>(
                    pixels, step);
                for (int view = 0; view < views; ++view) {
                    const double *first = &projections[view % buffers * pixels];
                    frames.push(pinflow::View(first, {pixels}), matrices[view]);
                }
                frames.finish();
            });
            if (scan.middle_slice() != expected || expected[expected.size() / 2 + side / 2] <= 0)
                throw std::runtime_error("the volumes differ, or are blank");
            std::printf(R"({"job": "Pushed projections, %d a launch, from %d %s", )"
                        R"("measurement": %s, "kernel_seconds": %g})"
                        "\n",
                        chunk, buffers, buffers == 1 ? "buffer" : "buffers", pushed.json().c_str(),
                        alone.seconds);
        }
    }
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
