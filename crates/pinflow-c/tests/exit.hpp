// Globals, which are destroyed after the thread's variables and the library's exit handler. A fault
// fails the run, and so does memory that LeakSanitizer finds unreachable.
#pragma once

#include "harness.hpp"

inline std::optional<pinflow::Buffer<uint32_t>> global_buffer;
inline std::optional<pinflow::Pending<uint32_t>> global_transfer;

TEST(a_global_may_hold_a_buffer_and_a_transfer_until_the_process_exits) {
    global_buffer.emplace(gpu, large);
    global_transfer = global_buffer->start_upload(pinflow::Pinned<uint32_t>(gpu, large));
    CHECK(download(*global_buffer) == Values(large));
}

inline std::optional<pinflow::Shared<uint32_t>> global_shared;
inline std::optional<pinflow::Pinned<uint32_t>> global_pinned;

TEST(a_global_may_hold_shared_and_pinned_memory_until_the_process_exits) {
    global_pinned.emplace(gpu, large);
    auto &shared = global_shared.emplace(gpu, 3);
    const auto x = upload({1, 2, 3});
    queue.submit(x.read(), shared.write(), adding());
    CHECK(copy_of(shared.host()) == Values{1, 2, 3});
}

inline Values global_records;
inline std::optional<pinflow::Feed<uint32_t>> global_feed;

TEST(a_global_may_hold_an_unfinished_feed_until_the_process_exits) {
    constexpr size_t count = 20, size = 3000;
    global_records = pattern(count * size, 1);
    pinflow::FeedOptions options;
    options.cache = 1 << 20;
    auto &feed =
        global_feed.emplace(gpu, pinflow::View(global_records).shaped({count, size}), options);
    CHECK(feed.begin() != feed.end());
}
