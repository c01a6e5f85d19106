// Allocators for std::vector. Include <pinflow.hpp> instead.
#pragma once

#include <map>
#include <mutex>
#include <new>
#include <vector>

#include "pinned.hpp"
#include "shared.hpp"

namespace pinflow {
namespace detail {

/// The blocks that an allocator and its copies have given out, by address.
template <class Block> class Heap {
public:
    explicit Heap(const Device &device) : device_(device.clone()) {}

    const Device &device() const noexcept { return device_; }

    void *add(void *address, Block block) {
        const std::lock_guard<std::mutex> lock(mutex_);
        blocks_.emplace(address, std::move(block));
        return address;
    }

    Block &at(const void *address) {
        const std::lock_guard<std::mutex> lock(mutex_);
        return blocks_.at(address);
    }

    void remove(const void *address) noexcept {
        std::unique_lock<std::mutex> lock(mutex_);
        const auto removed = blocks_.extract(address);
        // Freeing may wait for a kernel.
        lock.unlock();
    }

private:
    Device device_;
    std::mutex mutex_;
    std::map<const void *, Block> blocks_;
};

/// What both allocators have in common. It has no move, which would leave a vector unusable.
template <class T, class Block> class AllocatorOf {
    static_assert(alignof(T) <= 64, "memory is aligned to 64 bytes");

public:
    using value_type = T;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;

    AllocatorOf(const AllocatorOf &) noexcept = default;
    AllocatorOf &operator=(const AllocatorOf &) noexcept = default;

    void deallocate(T *data, size_t) noexcept { heap_->remove(data); }

    template <class U> bool operator==(const AllocatorOf<U, Block> &other) const noexcept {
        return heap_ == other.heap_;
    }
    template <class U> bool operator!=(const AllocatorOf<U, Block> &other) const noexcept {
        return heap_ != other.heap_;
    }

protected:
    template <class, class> friend class AllocatorOf;
    explicit AllocatorOf(const Device &device) : heap_(std::make_shared<Heap<Block>>(device)) {}
    template <class U>
    explicit AllocatorOf(const AllocatorOf<U, Block> &other) noexcept : heap_(other.heap_) {}

    static size_t bytes(size_t count) {
        if (count > SIZE_MAX / sizeof(T)) throw std::bad_array_new_length();
        return std::max<size_t>(count * sizeof(T), 1);
    }

    std::shared_ptr<Heap<Block>> heap_;
};

struct SharedAccess;

} // namespace detail

/// Gives page-locked memory, which uploads and downloads use directly.
template <class T> class PinnedAllocator : public detail::AllocatorOf<T, Pinned<std::byte>> {
    using Base = detail::AllocatorOf<T, Pinned<std::byte>>;

public:
    PinnedAllocator(const Device &device) : Base(device) {}
    template <class U> PinnedAllocator(const PinnedAllocator<U> &other) noexcept : Base(other) {}

    T *allocate(size_t count) {
        Pinned<std::byte> block(this->heap_->device(), Base::bytes(count));
        void *address = block.data();
        return static_cast<T *>(this->heap_->add(address, std::move(block)));
    }
};

/// Gives memory that the CPU and kernels both use as it is, at one lasting address.
///
/// Only some devices have such memory. On the others the constructor throws PINFLOW_UNSUPPORTED.
template <class T> class SharedAllocator : public detail::AllocatorOf<T, Shared<std::byte>> {
    using Base = detail::AllocatorOf<T, Shared<std::byte>>;

public:
    /// The block at the null address tests the device at once, and serves vectors with no memory.
    SharedAllocator(const Device &device) : Base(device) { this->heap_->add(nullptr, block(1)); }
    template <class U> SharedAllocator(const SharedAllocator<U> &other) noexcept : Base(other) {}

    T *allocate(size_t count) {
        auto shared = block(Base::bytes(count));
        void *address = shared.info().address;
        return static_cast<T *>(this->heap_->add(address, std::move(shared)));
    }

private:
    friend detail::SharedAccess;

    Shared<std::byte> block(size_t bytes) const {
        SharedOptions options;
        options.coherent = true;
        try {
            return Shared<std::byte>(this->heap_->device(), bytes, options);
        } catch (const Error &error) {
            if (error.status() != PINFLOW_UNSUPPORTED) throw;
            throw Error(error.status(),
                        "SharedAllocator needs memory that is coherent without mapping. Use "
                        "pinflow::Shared, which works on every device (" +
                            std::string(error.what()) + ")");
        }
    }
};

/// A vector in page-locked memory: `PinnedVector<float> values(size, gpu)`.
template <class T> using PinnedVector = std::vector<T, PinnedAllocator<T>>;

/// A vector that kernels use in place: `SharedVector<float> values(size, gpu)`. As with any
/// vector, its address changes only if it outgrows its capacity.
///
/// Nothing stops the CPU from racing a kernel: after a submission, call `wait` before you touch it.
/// After a submission that was to write it has thrown, the next must be an `overwrite`.
template <class T> using SharedVector = std::vector<T, SharedAllocator<T>>;

namespace detail {

struct SharedAccess {
    template <class T> static Shared<std::byte> &block(const SharedVector<T> &vector) {
        return vector.get_allocator().heap_->at(vector.capacity() == 0 ? nullptr : vector.data());
    }

    template <class U, class T>
    static Use<U> use(const SharedVector<T> &vector, pinflow_mode mode) {
        static_assert(std::is_trivially_copyable_v<T>, "kernels see the elements as bytes");
        return {block(vector).handle(), mode, vector.size(), Range{0, vector.size() * sizeof(T)}};
    }
};

} // namespace detail

/// Asks Queue::submit for access that only reads the vector.
template <class T> Use<const T> read(const SharedVector<T> &vector) {
    return detail::SharedAccess::use<const T>(vector, PINFLOW_READ);
}

/// Asks for access that reads and writes it.
template <class T> Use<T> write(SharedVector<T> &vector) {
    return detail::SharedAccess::use<T>(vector, PINFLOW_WRITE);
}

/// Asks for access that replaces every element.
template <class T> Use<T> overwrite(SharedVector<T> &vector) {
    return detail::SharedAccess::use<T>(vector, PINFLOW_OVERWRITE);
}

/// Waits for the kernels that use the vector, so that the CPU may.
template <class T> void wait(const SharedVector<T> &vector) {
    detail::SharedAccess::block(vector).wait();
}

} // namespace pinflow
