// One kernel for both of the examples' builds: CUDA under nvcc, and otherwise OpenCL. This stands
// for what your program has already. pinflow needs none of it.
#pragma once

#include <pinflow.hpp>

#include "launch.hpp"

#ifdef __CUDACC__

#define KERNEL(name, ...) __global__ void name __VA_ARGS__
#define GLOBAL
#define THREAD thread_index()

template <class T> T argument(T value) { return value; }
template <class T> T *argument(pinflow::DevicePtr<T> array) { return array.get(); }

template <class Function> class Kernel {
public:
    explicit Kernel(Function function) : function_(function) {}

    pinflow::Device device() const { return pinflow::Device::open("cuda"); }

    /// `count` is a multiple of `threads`.
    template <class... Args> void run(pinflow::Stream stream, size_t count, Args... args) const {
        function_<<<blocks(count), threads, 0, stream.cuda()>>>(argument(args)...);
        check(cudaGetLastError());
    }

private:
    Function function_;
};

#else

struct KernelText {
    const char *name, *source;
};

#define KERNEL(name, ...)                                                                             \
    constexpr KernelText name {                                                                       \
#name,                                                                                        \
            "#define GLOBAL global\n#define THREAD get_global_id(0)\nkernel void " #name #__VA_ARGS__ \
    }

template <class T> T argument(T value) { return value; }
template <class T> cl_mem argument(pinflow::DevicePtr<T> array) { return array.opencl(); }

class Kernel {
public:
    explicit Kernel(KernelText text) : own_(own_opencl_open(text.source, text.name)) {}
    Kernel(const Kernel &) = delete;
    Kernel &operator=(const Kernel &) = delete;
    ~Kernel() { own_opencl_close(&own_); }

    pinflow::Device device() const {
        return pinflow::Device::borrow_opencl(own_.context, own_.device);
    }

    template <class... Args> void run(pinflow::Stream stream, size_t count, Args... args) const {
        launch(stream.opencl(), own_.kernel, count, argument(args)...);
    }

private:
    own_opencl own_;
};

#endif
