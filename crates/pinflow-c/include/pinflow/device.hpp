// Devices, queues, events and `submit`. Include <pinflow.hpp> instead.
#pragma once

#include <array>
#include <optional>
#include <tuple>
#include <utility>

#include "error.hpp"
#include "launch_check.hpp"

// The drivers' handle types, so that neither driver's header is needed.
struct CUstream_st;
struct CUevent_st;
struct _cl_command_queue; // NOLINT(bugprone-reserved-identifier)
struct _cl_event;         // NOLINT(bugprone-reserved-identifier)
struct _cl_mem;           // NOLINT(bugprone-reserved-identifier)

namespace pinflow {

/// A device's budgets: `memory`, `staging` and `threads`, as in pinflow_device_options.
struct DeviceOptions : pinflow_device_options {
    DeviceOptions() noexcept : pinflow_device_options(detail::blank<pinflow_device_options>()) {}
};

/// One GPU, or the CPU. Open each once: a buffer or a queue works only with the opening that made
/// it.
class Device {
public:
    /// The device that PINFLOW_DEVICE names; else a CUDA GPU, else an OpenCL GPU, else "host".
    static Device best(const DeviceOptions &options = {}) {
        return Device(detail::make<pinflow_device>(pinflow_device_open, nullptr, &options));
    }

    /// "auto", "cuda[:N]", "opencl[:N]" or "host". A CUDA device shares the runtime's context.
    static Device open(const std::string &name, const DeviceOptions &options = {}) {
        return Device(detail::make<pinflow_device>(pinflow_device_open, name.c_str(), &options));
    }

    /// Works in your CUcontext, which outlives everything made from the device.
    static Device borrow_cuda(void *context, const DeviceOptions &options = {}) {
        return Device(detail::make<pinflow_device>(pinflow_device_borrow_cuda, context, &options));
    }

    /// Works on one cl_device_id of your cl_context.
    static Device borrow_opencl(void *context, void *id, const DeviceOptions &options = {}) {
        return Device(
            detail::make<pinflow_device>(pinflow_device_borrow_opencl, context, id, &options));
    }

    /// Another owner of the same opening.
    Device clone() const {
        return Device(detail::make<pinflow_device>(pinflow_device_clone, handle()));
    }

    /// What it is, and what it has done.
    pinflow_device_info info() const {
        return detail::ask<pinflow_device_info>(pinflow_device_get_info, handle());
    }

    /// Frees the memory that is kept for reuse. On CUDA this waits for the whole GPU.
    void trim() const { detail::check(pinflow_device_trim(handle())); }

    /// The C handle, which stays this object's.
    pinflow_device *handle() const noexcept { return handle_.get(); }

private:
    explicit Device(detail::Owner<pinflow_device> handle) noexcept : handle_(std::move(handle)) {}

    detail::Owner<pinflow_device> handle_;
};

/// Limits the bytes that pinflow pins in this process.
inline void set_pinned_budget(size_t bytes) { detail::check(pinflow_set_pinned_budget(bytes)); }

/// The native queue to launch on, during a submission or a step.
class Stream {
public:
    explicit Stream(void *native) noexcept : native_(native) {}

    /// As a cudaStream_t.
    CUstream_st *cuda() const noexcept { return static_cast<CUstream_st *>(native_); }
    /// As a cl_command_queue.
    _cl_command_queue *opencl() const noexcept { return static_cast<_cl_command_queue *>(native_); }

private:
    void *native_;
};

/// An array's native pointer, for launches during a submission or a step.
template <class T> class DevicePtr {
public:
    DevicePtr(void *native, size_t size) noexcept : native_(native), size_(size) {}

    /// As a CUDA device pointer. On "host", the address, at which you may work at once.
    T *get() const noexcept { return static_cast<T *>(native_); }
    /// As a cl_mem.
    _cl_mem *opencl() const noexcept { return static_cast<_cl_mem *>(native_); }
    /// The number of elements.
    size_t size() const noexcept { return size_; }

private:
    void *native_;
    size_t size_;
};

/// Some elements of a shared array: `{first, len}`.
using Range = pinflow_range;

/// A request to read, write or overwrite one array, for Queue::submit. `T` is const for a read.
template <class T> class [[nodiscard]] Use {
public:
    Use(pinflow_array *array, pinflow_mode mode, size_t size) noexcept
        : raw_{array, nullptr, nullptr, mode, nullptr}, size_(size) {}
    Use(pinflow_shared *shared, pinflow_mode mode, size_t size, std::optional<Range> range) noexcept
        : raw_{nullptr, shared, nullptr, mode, nullptr}, size_(size), range_(range) {}

    /// The C struct, valid while this object is.
    pinflow_use raw() const noexcept {
        pinflow_use raw = raw_;
        raw.range = range_ ? &*range_ : nullptr;
        return raw;
    }

    /// The pointer that pinflow_submission_begin has put into `raw`.
    DevicePtr<T> granted(const pinflow_use &raw) const noexcept { return {raw.native, size_}; }

private:
    pinflow_use raw_;
    size_t size_;
    std::optional<Range> range_;
};

namespace detail {

/// `args` holds the uses, numbered by `I`, and then the function.
template <class Args, size_t... I>
void submit_uses(const pinflow_queue *queue, Args args, std::index_sequence<I...>) {
    std::array<pinflow_use, sizeof...(I)> uses{std::get<I>(args).raw()...};
    auto open = make<pinflow_submission>(pinflow_submission_begin, queue, uses.data(), uses.size());
    auto &enqueue = std::get<sizeof...(I)>(args);
    const Stream stream(pinflow_queue_native(queue));
    static_assert(std::is_void_v<decltype(enqueue(stream, std::get<I>(args).granted(uses[I])...))>,
                  "a result would be ignored: report a failed launch by throwing");
    checking_launches([&] { enqueue(stream, std::get<I>(args).granted(uses[I])...); });
    check(pinflow_submission_end(open.release(), true));
}

template <class... Args> void submit(const pinflow_queue *queue, Args &...args) {
    submit_uses(queue, std::tie(args...), std::make_index_sequence<sizeof...(Args) - 1>());
}

} // namespace detail

/// A point in a queue. You need one only to order work that is outside any submission.
class Event {
public:
    /// Wraps your cl_event, or your recorded cudaEvent_t. It outlives the result, and is not
    /// recorded again meanwhile.
    static Event borrow(const Device &device, void *native) {
        return Event(detail::make<pinflow_event>(pinflow_event_borrow, device.handle(), native));
    }

    /// As a cudaEvent_t, valid while this object is. See pinflow_event_native.
    CUevent_st *cuda() const noexcept {
        return static_cast<CUevent_st *>(pinflow_event_native(handle()));
    }

    /// As a cl_event, likewise.
    _cl_event *opencl() const noexcept {
        return static_cast<_cl_event *>(pinflow_event_native(handle()));
    }

    /// Waits until it is done.
    void wait() const { detail::check(pinflow_event_wait(handle())); }

    /// The C handle, which stays this object's.
    pinflow_event *handle() const noexcept { return handle_.get(); }

private:
    friend class Queue;
    explicit Event(detail::Owner<pinflow_event> handle) noexcept : handle_(std::move(handle)) {}

    detail::Owner<pinflow_event> handle_;
};

/// Work that runs on a device in order: a CUDA stream, or an OpenCL command queue.
class Queue {
public:
    /// A new queue. On CUDA it is ordered with the default stream, as one from cudaStreamCreate is.
    explicit Queue(const Device &device)
        : handle_(detail::make<pinflow_queue>(pinflow_queue_create, device.handle())) {}

    /// Wraps your cudaStream_t (null is the default stream) or in-order cl_command_queue, which
    /// outlives the result and the pipelines that use it.
    static Queue borrow(const Device &device, void *native) {
        return Queue(detail::make<pinflow_queue>(pinflow_queue_borrow, device.handle(), native));
    }

    /// Takes any number of uses and then a function, which it calls with the Stream and a DevicePtr
    /// for each use. The function's launches wait for the arrays' earlier uses, and later uses wait
    /// for them. If it throws, the arrays that it was to write are invalid until overwritten. Under
    /// nvcc, a launch that fails throws.
    ///
    ///     queue.submit(x.read(), y.write(), [&](auto stream, auto x, auto y) {
    ///         add<<<blocks, 256, 0, stream.cuda()>>>(x.get(), y.get(), y.size());
    ///     });
    template <class... Args> void submit(Args &&...uses_then_function) const {
        detail::submit(handle(), uses_then_function...);
    }

    /// An event behind all work that is in the queue now.
    Event record() const {
        return Event(detail::make<pinflow_event>(pinflow_queue_record, handle()));
    }

    /// Holds back later work in the queue until `event` is done.
    void wait_for(const Event &event) const {
        detail::check(pinflow_queue_wait_for(handle(), event.handle()));
    }

    /// Waits until all work in the queue is done.
    void wait() const { detail::check(pinflow_queue_wait(handle())); }

    /// The C handle, which stays this object's.
    pinflow_queue *handle() const noexcept { return handle_.get(); }

private:
    explicit Queue(detail::Owner<pinflow_queue> handle) noexcept : handle_(std::move(handle)) {}

    detail::Owner<pinflow_queue> handle_;
};

} // namespace pinflow
