// Launching kernels, with errors as exceptions: on CUDA under nvcc, and otherwise on OpenCL.
#pragma once

#include <stdexcept>
#include <string>

#ifdef __CUDACC__

inline void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

constexpr unsigned threads = 256;

inline unsigned blocks(size_t count) { return unsigned((count + threads - 1) / threads); }

__device__ inline size_t thread_index() { return size_t{blockIdx.x} * blockDim.x + threadIdx.x; }

#else

#include "own_opencl.h"

inline void check(cl_int status) {
    if (status != CL_SUCCESS) throw std::runtime_error("OpenCL error " + std::to_string(status));
}

template <class... Args>
void launch(cl_command_queue queue, cl_kernel kernel, size_t count, const Args &...args) {
    cl_uint index = 0;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a cl_mem is passed as the pointer that it is.
    (check(clSetKernelArg(kernel, index++, sizeof args, &args)), ...);
    check(clEnqueueNDRangeKernel(queue, kernel, 1, nullptr, &count, nullptr, 0, nullptr, nullptr));
}

#endif
