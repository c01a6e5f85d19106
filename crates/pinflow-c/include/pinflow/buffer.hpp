// Device memory and its transfers. Include <pinflow.hpp> instead.
#pragma once

#include "pinned.hpp"

namespace pinflow {

/// Device memory that holds `T`s. It remembers its last writer and its readers, so a use on any
/// queue waits for exactly those. It may be destroyed while work on it is queued.
template <class T> class Buffer {
public:
    /// `size` elements of unspecified value, to be overwritten.
    Buffer(const Device &device, size_t size)
        : Buffer(detail::make<pinflow_array>(pinflow_array_create, device.handle(),
                                             detail::dtype<T>(), size),
                 size) {}

    /// Wraps your CUDA device pointer or cl_mem. Destroying the result waits for its uses, and
    /// frees nothing. pinflow_array_borrow says which of your queued work its first use waits for.
    static Buffer borrow(const Device &device, void *native, size_t size) {
        return Buffer(detail::make<pinflow_array>(pinflow_array_borrow, device.handle(), native,
                                                  detail::dtype<T>(), size),
                      size);
    }

    /// The number of elements.
    size_t size() const noexcept { return handle_ ? size_ : 0; }

    /// Replaces the contents by as many elements, converting them. They are free to change as soon
    /// as it returns.
    Report upload(const View &from) {
        return detail::ask<Report>(pinflow_array_upload, handle(), &from.raw());
    }

    /// Like `upload`, to the elements from `first` on. With a `pitch`, the rows of `from` start
    /// that many elements apart.
    Report upload_at(size_t first, const View &from, size_t pitch = 0) {
        return detail::ask<Report>(pinflow_array_upload_at, handle(), first, pitch, &from.raw());
    }

    /// Copies the contents, once their last write is done, to as many elements, converting them.
    Report download(const ViewMut &to) const {
        return detail::ask<Report>(pinflow_array_download, handle(), &to.raw());
    }

    /// Like `download`, from a part as in `upload_at`.
    Report download_at(size_t first, const ViewMut &to, size_t pitch = 0) const {
        return detail::ask<Report>(pinflow_array_download_at, handle(), first, pitch, &to.raw());
    }

    /// Replaces the contents by those of a buffer of the same size. The copy runs on the device, in
    /// `queue`, and the call does not wait for it.
    void copy_from(const Queue &queue, const Buffer &from) {
        detail::check(pinflow_array_copy_from(handle(), queue.handle(), from.handle()));
    }

    /// Starts an upload, and returns at once. If it throws, `from` is still yours.
    template <class U> [[nodiscard]] Pending<U> start_upload(Pinned<U> &&from) {
        detail::check(pinflow_array_start_upload(handle(), from.handle_.get()));
        return Pending<U>(std::move(from));
    }

    /// Starts a download after the last write, and returns at once. If it throws, `to` is still
    /// yours.
    template <class U> [[nodiscard]] Pending<U> start_download(Pinned<U> &&to) const {
        detail::check(pinflow_array_start_download(handle(), to.handle_.get()));
        return Pending<U>(std::move(to));
    }

    /// Asks Queue::submit for access that only reads.
    Use<const T> read() const noexcept { return {handle(), PINFLOW_READ, size()}; }
    /// Asks for access that reads and writes.
    Use<T> write() noexcept { return {handle(), PINFLOW_WRITE, size()}; }
    /// Asks for access that replaces every element.
    Use<T> overwrite() noexcept { return {handle(), PINFLOW_OVERWRITE, size()}; }

    /// Waits for every transfer and kernel that uses it. Only timing needs this.
    void wait() const { detail::check(pinflow_array_wait(handle())); }

    /// The C handle, which stays this object's.
    pinflow_array *handle() const noexcept { return handle_.get(); }

private:
    template <class...> friend class Feed;
    Buffer(detail::Owner<pinflow_array> handle, size_t size) noexcept
        : handle_(std::move(handle)), size_(size) {}

    detail::Owner<pinflow_array> handle_;
    size_t size_;
};

} // namespace pinflow
