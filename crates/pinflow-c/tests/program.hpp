// An existing program's own context, queues, memory, events and kernel: on CUDA under nvcc, and
// otherwise on OpenCL. None of it goes through pinflow.
#pragma once

#include <atomic>
#include <pinflow.hpp>
#include <thread>

#include "../examples/launch.hpp"

using Values = std::vector<uint32_t>;

#ifdef __CUDACC__

__global__ void add_kernel(const uint32_t *x, uint32_t *y, size_t count) {
    if (thread_index() < count) y[thread_index()] += x[thread_index()];
}

struct Program {
    cudaStream_t queue = new_queue(), other_queue = new_queue();

    /// Loading a kernel waits for every stream, so it must not happen during a stall.
    Program() {
        add_kernel<<<1, 1, 0, queue>>>(nullptr, nullptr, 0);
        check(cudaStreamSynchronize(queue));
    }
    ~Program() {
        cudaStreamDestroy(queue);
        cudaStreamDestroy(other_queue);
    }

    static cudaStream_t new_queue() {
        cudaStream_t stream;
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        return stream;
    }

    pinflow::Device device(const pinflow::DeviceOptions &options) const {
        const auto primary = pinflow::Device::open("cuda");
        return pinflow::Device::borrow_cuda(primary.info().native_context, options);
    }

    void add(void *stream, void *x, void *y, size_t count) const {
        add_kernel<<<blocks(count), threads, 0, cudaStream_t(stream)>>>(
            static_cast<uint32_t *>(x), static_cast<uint32_t *>(y), count);
        check(cudaGetLastError());
    }

    void copy(void *stream, void *from, void *to, size_t count) const {
        check(cudaMemcpyAsync(to, from, count * 4, cudaMemcpyDefault, cudaStream_t(stream)));
    }

    void *allocate(const Values &values) const {
        void *memory;
        check(cudaMalloc(&memory, values.size() * 4));
        check(cudaMemcpyAsync(memory, values.data(), values.size() * 4, cudaMemcpyDefault, queue));
        check(cudaStreamSynchronize(queue));
        return memory;
    }

    /// Reads the memory after the work in `other_queue`, and frees it.
    Values take(void *memory, size_t count) const {
        Values values(count);
        copy(other_queue, memory, values.data(), count);
        check(cudaStreamSynchronize(other_queue));
        check(cudaFree(memory));
        return values;
    }

    cudaEvent_t record(cudaStream_t stream) const {
        cudaEvent_t event;
        check(cudaEventCreate(&event));
        check(cudaEventRecord(event, stream));
        return event;
    }

    void wait_for(cudaStream_t stream, const pinflow::Event &event) const {
        check(cudaStreamWaitEvent(stream, event.cuda()));
    }

    void finish_with(cudaEvent_t event) const {
        check(cudaEventSynchronize(event));
        check(cudaEventDestroy(event));
    }
};

/// Holds back `queue` for as long as it lives.
class Stall {
public:
    explicit Stall(const Program &program) : over_(new std::atomic<bool>(false)) {
        check(cudaLaunchHostFunc(program.queue, hold, over_));
    }
    ~Stall() { *over_ = true; }

private:
    static void hold(void *flag) {
        const std::unique_ptr<std::atomic<bool>> over(static_cast<std::atomic<bool> *>(flag));
        while (!*over) std::this_thread::yield();
    }

    std::atomic<bool> *over_;
};

inline void *native(pinflow::Stream stream) { return stream.cuda(); }

#else

struct Program {
    own_opencl own = own_opencl_open("kernel void add(global const uint *x, global uint *y) {"
                                     "    y[get_global_id(0)] += x[get_global_id(0)];"
                                     "}",
                                     "add");
    cl_command_queue queue = own.queue;
    cl_command_queue other_queue = clCreateCommandQueue(own.context, own.device, 0, nullptr);

    ~Program() {
        cl_check(clReleaseCommandQueue(other_queue));
        own_opencl_close(&own);
    }

    pinflow::Device device(const pinflow::DeviceOptions &options) const {
        return pinflow::Device::borrow_opencl(own.context, own.device, options);
    }

    void add(void *stream, void *x, void *y, size_t count) const {
        launch(cl_command_queue(stream), own.kernel, count, x, y);
    }

    void copy(void *stream, void *from, void *to, size_t count) const {
        check(clEnqueueCopyBuffer(cl_command_queue(stream), cl_mem(from), cl_mem(to), 0, 0,
                                  count * 4, 0, nullptr, nullptr));
    }

    void *allocate(Values values) const {
        cl_int status = CL_SUCCESS;
        void *memory = clCreateBuffer(own.context, CL_MEM_COPY_HOST_PTR, values.size() * 4,
                                      values.data(), &status);
        check(status);
        return memory;
    }

    /// Reads the memory after the work in `other_queue`, and frees it.
    Values take(void *memory, size_t count) const {
        Values values(count);
        check(clEnqueueReadBuffer(other_queue, cl_mem(memory), CL_TRUE, 0, count * 4, values.data(),
                                  0, nullptr, nullptr));
        check(clReleaseMemObject(cl_mem(memory)));
        return values;
    }

    /// It does not flush, as programs often do not.
    cl_event record(cl_command_queue stream) const {
        cl_event event = nullptr;
        check(clEnqueueMarkerWithWaitList(stream, 0, nullptr, &event));
        return event;
    }

    void wait_for(cl_command_queue stream, const pinflow::Event &event) const {
        cl_event native = event.opencl();
        check(clEnqueueBarrierWithWaitList(stream, 1, &native, nullptr));
    }

    void finish_with(cl_event event) const {
        check(clWaitForEvents(1, &event));
        check(clReleaseEvent(event));
    }
};

/// Holds back `queue` for as long as it lives.
class Stall {
public:
    explicit Stall(const Program &program)
        : over_(clCreateUserEvent(program.own.context, nullptr)) {
        check(clEnqueueBarrierWithWaitList(program.queue, 1, &over_, nullptr));
    }
    ~Stall() {
        cl_check(clSetUserEventStatus(over_, CL_COMPLETE));
        cl_check(clReleaseEvent(over_));
    }

private:
    cl_event over_;
};

inline void *native(pinflow::Stream stream) { return stream.opencl(); }

#endif

template <class T> void *native(pinflow::DevicePtr<T> pointer) { return pointer.opencl(); }
