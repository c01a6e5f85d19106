// Batches on the device in any order, prefetched and cached. Include <pinflow.hpp> instead.
#pragma once

#include <vector>

#include "buffer.hpp"

namespace pinflow {

/// Which records a feed visits.
class Order {
public:
    /// Every record, first to last.
    static Order sequential() { return Order(PINFLOW_SEQUENTIAL); }
    /// Every record once, in another order each epoch, which depends only on `seed`.
    static Order shuffled(uint64_t seed) { return Order(PINFLOW_SHUFFLED, seed); }
    /// Like `shuffled`, but runs of `block` records stay together, as one read of a slow disk.
    static Order shuffled_blocks(uint64_t seed, size_t block) {
        Order order = shuffled(seed);
        order.block_ = block;
        return order;
    }
    /// Exactly these records, which may repeat.
    static Order listed(std::vector<size_t> indices) {
        return Order(PINFLOW_LISTED, 0, std::move(indices));
    }
    /// Those that Feed::request asks for while the feed runs.
    static Order requested() { return Order(PINFLOW_REQUESTED); }

private:
    template <class...> friend class Feed;
    explicit Order(pinflow_order kind, uint64_t seed = 0, std::vector<size_t> indices = {})
        : kind_(kind), seed_(seed), indices_(std::move(indices)) {}

    pinflow_order kind_;
    uint64_t seed_;
    size_t block_ = 0;
    std::vector<size_t> indices_;
};

/// How a feed's records reach the device. Only `registered` pins the inputs.
enum class Route : pinflow_route {
    automatic = PINFLOW_ROUTE_AUTOMATIC,
    staged = PINFLOW_ROUTE_STAGED,
    direct = PINFLOW_ROUTE_DIRECT,
    registered = PINFLOW_ROUTE_REGISTERED,
    in_place = PINFLOW_ROUTE_IN_PLACE,
};

/// A place in a feed's order, to save with a checkpoint and to resume from.
using Position = pinflow_position;

/// A feed's settings, as in pinflow_feed_options. Zero is each number's default.
struct FeedOptions {
    Order order = Order::sequential();
    size_t epochs = 0;
    size_t batch_size = 0;
    bool drop_last = false;
    size_t prefetch = 0;
    /// In bytes.
    size_t cache = 0;
    size_t rank = 0;
    size_t world_size = 0;
    Route route = Route::automatic;
    Position resume{};
};

/// Some records on the device. It is yours to keep, change, or destroy right after a launch.
template <class... T> struct Batch {
    /// A buffer for each of the feed's inputs.
    std::tuple<Buffer<T>...> buffers;
    /// Which records they hold. The last batch of an epoch may be short.
    std::vector<size_t> indices;

    /// The buffer of input `I`.
    template <size_t I = 0> auto &get() noexcept { return std::get<I>(buffers); }
    template <size_t I = 0> const auto &get() const noexcept { return std::get<I>(buffers); }
    /// Asks Queue::submit to read the first buffer.
    auto read() const noexcept { return get().read(); }
};

/// Gives batches, with the next ones always on their way. Its inputs are `T...` on the device.
///
///     for (auto &batch : pinflow::Feed<float, int>(gpu, images, labels, options)) ...
template <class... T> class Feed {
    static_assert(sizeof...(T) > 0, "name each input's type on the device, as in Feed<float>");
    template <class> struct Input { using type = View; };

public:
    /// Starts it, with a view for each input. Their memory stays allocated and unchanged until the
    /// feed is destroyed.
    Feed(const Device &device, const typename Input<T>::type &...views,
         const FeedOptions &options = {})
        : record_sizes_{record_size(views.raw())...} {
        const std::array<pinflow_input, sizeof...(T)> inputs{
            pinflow_input{views.raw(), detail::dtype<T>()}...};
        auto raw = detail::blank<pinflow_feed_options>();
        raw.inputs = inputs.data();
        raw.input_count = inputs.size();
        raw.order = options.order.kind_;
        raw.seed = options.order.seed_;
        raw.indices = options.order.indices_.data();
        raw.index_count = options.order.indices_.size();
        raw.epochs = options.epochs;
        raw.batch_size = options.batch_size;
        raw.drop_last = options.drop_last;
        raw.prefetch = options.prefetch;
        raw.cache = options.cache;
        raw.rank = options.rank;
        raw.world_size = options.world_size;
        raw.route = static_cast<pinflow_route>(options.route);
        raw.block = options.order.block_;
        raw.resume = options.resume;
        handle_ = detail::make<pinflow_feed>(pinflow_feed_start, device.handle(), &raw);
    }

    /// The next batch, if there is one.
    std::optional<Batch<T...>> next() { return next(std::index_sequence_for<T...>()); }

    /// Asks a feed of Order::requested for these records next, and sets them on their way.
    void request(const std::vector<size_t> &indices) {
        detail::check(pinflow_feed_request(handle(), indices.data(), indices.size()));
    }

    /// Where the batch after the last one given starts, for FeedOptions::resume.
    Position position() const {
        Position position{};
        detail::check(pinflow_feed_position(handle(), &position));
        return position;
    }

    /// What it has done so far.
    Report report() const { return detail::ask<Report>(pinflow_feed_report, handle()); }

    /// For a range-for, which takes the batches that are left.
    class iterator {
    public:
        Batch<T...> &operator*() noexcept { return *batch_; }
        bool operator!=(std::nullptr_t) const noexcept { return batch_.has_value(); }
        iterator &operator++() {
            // First, so that the feed can use its memory again.
            batch_.reset();
            batch_ = feed_->next();
            return *this;
        }

    private:
        friend Feed;
        explicit iterator(Feed *feed) : feed_(feed), batch_(feed->next()) {}

        Feed *feed_;
        std::optional<Batch<T...>> batch_;
    };

    iterator begin() { return iterator(this); }
    std::nullptr_t end() const noexcept { return nullptr; }

    /// The C handle, which stays this object's.
    pinflow_feed *handle() const noexcept { return handle_.get(); }

private:
    static size_t record_size(const pinflow_view &view) noexcept {
        size_t size = 1;
        for (size_t axis = 1; axis < view.rank; ++axis) size *= view.shape[axis];
        return size;
    }

    template <size_t... I> std::optional<Batch<T...>> next(std::index_sequence<I...>) {
        std::array<pinflow_array *, sizeof...(T)> arrays{};
        size_t count = 0;
        const size_t *indices = nullptr;
        detail::check(pinflow_feed_next(handle(), arrays.data(), arrays.size(), &count, &indices));
        if (count == 0) return std::nullopt;
        return Batch<T...>{
            {Buffer<T>(detail::Owner<pinflow_array>(arrays[I]), count * record_sizes_[I])...},
            std::vector<size_t>(indices, indices + count)};
    }

    std::array<size_t, sizeof...(T)> record_sizes_;
    detail::Owner<pinflow_feed> handle_;
};

} // namespace pinflow
