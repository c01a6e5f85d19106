// One vector for the CPU and the device. Include <pinflow.hpp> instead.
#pragma once

#include <type_traits>

#include "device.hpp"

namespace pinflow {

/// What a shared array must be: `zero_copy`, `lasting_address`, `coherent`, `host_writes_only`,
/// `capacity` and `adopt`, as in pinflow_shared_options.
struct SharedOptions : pinflow_shared_options {
    SharedOptions() noexcept : pinflow_shared_options(detail::blank<pinflow_shared_options>()) {}
};

/// The CPU's access to a shared array. While it lives, every other use of the elements throws.
template <class T> class HostView {
public:
    size_t size() const noexcept { return handle_ ? size_ : 0; }
    /// A pointer must not outlive the view, so a temporary view gives none.
    T *data() const &noexcept { return handle_ ? static_cast<T *>(data_) : nullptr; }
    T *data() const && = delete;
    T *begin() const &noexcept { return data(); }
    T *begin() const && = delete;
    T *end() const &noexcept { return data() + size(); }
    T *end() const && = delete;
    T &operator[](size_t index) const noexcept { return data()[index]; }

private:
    template <class> friend class Shared;
    HostView(pinflow_shared *shared, pinflow_mode mode, size_t all, std::optional<Range> range)
        : size_(range ? range->len : all),
          handle_(detail::make<pinflow_host_view>(pinflow_shared_host, shared, mode,
                                                  range ? &*range : nullptr, &data_)) {}

    void *data_ = nullptr;
    size_t size_;
    detail::Owner<pinflow_host_view> handle_;
};

/// A growable array that both the CPU and kernels use, on any device. Each side asks to read, write
/// or overwrite it, or a range of it, and only what is stale and needed moves.
template <class T> class Shared {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= 64,
                  "elements are moved as bytes, and aligned to at most 64");
    using Part = std::optional<Range>;

public:
    /// `size` elements with every byte zero, in the place that suits the device best.
    explicit Shared(const Device &device, size_t size = 0, const SharedOptions &options = {})
        : handle_(detail::make<pinflow_shared>(pinflow_shared_create, device.handle(), sizeof(T),
                                               size, &options)),
          size_(size) {}

    size_t size() const noexcept { return handle_ ? size_ : 0; }
    bool empty() const noexcept { return size() == 0; }
    size_t capacity() const { return info().capacity; }
    void reserve(size_t capacity) { detail::check(pinflow_shared_reserve(handle(), capacity)); }
    void push_back(const T &value) { extend(&value, 1); }
    void clear() { resize(0); }

    /// Appends a copy of `count` elements.
    void extend(const T *values, size_t count) {
        detail::check(pinflow_shared_extend(handle(), values, count));
        size_ += count;
    }

    /// New elements have every byte zero.
    void resize(size_t size) {
        detail::check(pinflow_shared_resize(handle(), size));
        size_ = size;
    }

    /// The elements, for the CPU to read, once the kernels that write them are done.
    HostView<const T> host(Range range) { return {handle(), PINFLOW_READ, size(), range}; }
    HostView<const T> host() { return {handle(), PINFLOW_READ, size(), Part()}; }
    /// The elements, for the CPU to read and write.
    HostView<T> host_mut(Range range) { return {handle(), PINFLOW_WRITE, size(), range}; }
    HostView<T> host_mut() { return {handle(), PINFLOW_WRITE, size(), Part()}; }
    /// The elements, for the CPU to replace. The current ones are not fetched.
    HostView<T> host_overwrite(Range range) { return {handle(), PINFLOW_OVERWRITE, size(), range}; }
    HostView<T> host_overwrite() { return {handle(), PINFLOW_OVERWRITE, size(), Part()}; }

    /// Asks Queue::submit for access that only reads. With a range the pointer is still the whole
    /// array's, and the kernel keeps to that range.
    Use<const T> read(Range range) const noexcept { return use<const T>(PINFLOW_READ, range); }
    Use<const T> read() const noexcept { return use<const T>(PINFLOW_READ, Part()); }
    /// Asks for access that reads and writes.
    Use<T> write(Range range) noexcept { return use<T>(PINFLOW_WRITE, range); }
    Use<T> write() noexcept { return use<T>(PINFLOW_WRITE, Part()); }
    /// Asks for access that replaces the elements, so that the old ones do not move.
    Use<T> overwrite(Range range) noexcept { return use<T>(PINFLOW_OVERWRITE, range); }
    Use<T> overwrite() noexcept { return use<T>(PINFLOW_OVERWRITE, Part()); }

    /// Starts what `host` will need, behind the kernels that write the elements, and returns.
    void prefetch_to_host(Range range) {
        detail::check(pinflow_shared_prefetch_to_host(handle(), &range));
    }
    void prefetch_to_host() { prefetch_to_host({0, size()}); }

    /// Starts what a kernel that reads the elements will need, and returns.
    void prefetch_to_device(Range range) {
        detail::check(pinflow_shared_prefetch_to_device(handle(), &range));
    }
    void prefetch_to_device() { prefetch_to_device({0, size()}); }

    /// Waits for every kernel and transfer that uses it.
    void wait() const { detail::check(pinflow_shared_wait(handle())); }

    /// Where it keeps its elements, and why.
    pinflow_shared_info info() const {
        return detail::ask<pinflow_shared_info>(pinflow_shared_get_info, handle());
    }

    /// The C handle, which stays this object's. Do not change the length through it.
    pinflow_shared *handle() const noexcept { return handle_.get(); }

private:
    template <class U> Use<U> use(pinflow_mode mode, Part range) const noexcept {
        return {handle(), mode, size(), range};
    }

    detail::Owner<pinflow_shared> handle_;
    size_t size_;
};

} // namespace pinflow
