// Page-locked host memory, and transfers that own it. Include <pinflow.hpp> instead.
#pragma once

#include "device.hpp"
#include "view.hpp"

namespace pinflow {

template <class T> class Buffer;
template <class T> class Pending;

/// Page-locked host memory, which the device reads and writes with no copy by the CPU.
template <class T> class Pinned {
public:
    /// `size` zeros. They count against the pinned budget.
    Pinned(const Device &device, size_t size)
        : handle_(detail::make<pinflow_pinned>(pinflow_pinned_create, device.handle(),
                                               detail::dtype<T>(), size)),
          size_(size) {
        detail::check(pinflow_pinned_wait(handle_.get(), &data_));
    }

    /// It is empty once it has been moved from, as while a transfer has it.
    size_t size() const noexcept { return handle_ ? size_ : 0; }
    T *data() noexcept { return handle_ ? static_cast<T *>(data_) : nullptr; }
    const T *data() const noexcept { return handle_ ? static_cast<T *>(data_) : nullptr; }
    T *begin() noexcept { return data(); }
    T *end() noexcept { return data() + size(); }
    const T *begin() const noexcept { return data(); }
    const T *end() const noexcept { return data() + size(); }
    T &operator[](size_t index) noexcept { return data()[index]; }
    const T &operator[](size_t index) const noexcept { return data()[index]; }

private:
    template <class> friend class Buffer;
    friend class Pending<T>;

    detail::Owner<pinflow_pinned> handle_;
    size_t size_;
    void *data_ = nullptr;
};

/// A transfer in the background, which gives its buffer back when it is done. If it is destroyed,
/// the transfer goes on and the buffer is freed afterwards.
template <class T> class Pending {
public:
    /// One that is already done, for the first round of a loop.
    explicit Pending(Pinned<T> &&buffer) noexcept : buffer_(std::move(buffer)) {}

    /// Whether `wait` would return at once.
    bool is_done() const {
        bool done = false;
        detail::check(pinflow_pinned_is_done(buffer_.handle_.get(), &done));
        return done;
    }

    /// Waits until the transfer is done, and gives the buffer back. If the transfer failed, this
    /// throws, and a second call gives the buffer.
    Pinned<T> wait() {
        detail::check(pinflow_pinned_wait(buffer_.handle_.get(), &buffer_.data_));
        return std::move(buffer_);
    }

private:
    Pinned<T> buffer_;
};

/// Your own memory, page-locked in place for as long as this lives. Destroy it after the feeds and
/// pipelines that use the memory, and before the memory. On CUDA that waits for the whole GPU.
class Registered {
public:
    Registered(const Device &device, void *data, size_t bytes)
        : handle_(detail::make<pinflow_registered>(pinflow_registered_create, device.handle(), data,
                                                   bytes)) {}

    /// Whether all of it is really page-locked. Transfers give the same results either way.
    bool is_pinned() const noexcept { return pinflow_registered_is_pinned(handle_.get()); }

private:
    detail::Owner<pinflow_registered> handle_;
};

} // namespace pinflow
