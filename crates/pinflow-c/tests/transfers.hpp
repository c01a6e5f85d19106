// Uploads and downloads: converting, pitched, pinned and registered.
#pragma once

#include "harness.hpp"

TEST(elements_are_converted_on_the_way_up_and_on_the_way_down) {
    const std::vector<double> doubles{1.5, -2.25, 300.75, 1e-50};
    std::vector<float> floats(4);
    std::array<uint8_t, 4> bytes{};
    pinflow::Buffer<float> buffer(gpu, 4);
    const auto report = buffer.upload(doubles);
    CHECK(report.bytes_read == 32 && report.bytes_uploaded == 16);
    buffer.download(floats);
    buffer.download(bytes);
    CHECK(floats == std::vector<float>{1.5F, -2.25F, 300.75F, 0.0F});
    CHECK(bytes == std::array<uint8_t, 4>{1, 0, 255, 0});
}

TEST(rows_keep_their_gaps_with_a_pitch_on_both_sides) {
    constexpr size_t planes = 40, height = 33, width = 501, rows = planes * height;
    constexpr size_t host_pitch = 503, device_pitch = 512, first = 7;
    const Values host = pattern(rows * host_pitch, 1), gaps = pattern(rows * device_pitch, 2);
    Values on_device = gaps, back(host.size()), expected(host.size());
    for (size_t row = 0; row < rows; ++row) {
        std::copy_n(&host[row * host_pitch], width, &on_device[first + row * device_pitch]);
        std::copy_n(&host[row * host_pitch], width, &expected[row * host_pitch]);
    }
    // So small a budget that the rows need many chunks.
    auto options = small_staging();
    options.memory = 1 << 20;
    const auto tight = program.device(options);
    void *memory = program.allocate(gaps);
    {
        auto buffer = pinflow::Buffer<uint32_t>::borrow(tight, memory, gaps.size());
        const pinflow::View from(host.data(), {planes, height, width});
        buffer.upload_at(first, from.strided({0, host_pitch * 4}), device_pitch);
        const pinflow::ViewMut to(back.data(), {rows, width});
        buffer.download_at(first, to.strided({host_pitch * 4}), device_pitch);
    }
    CHECK(program.take(memory, gaps.size()) == on_device);
    CHECK(back == expected);
}

TEST(a_part_is_replaced_from_a_view_that_runs_backwards) {
    const Values values{1, 2, 3};
    auto buffer = upload({9, 9, 9, 9, 9});
    buffer.upload_at(1, pinflow::View(&values[2], {3}).strided({-4}));
    CHECK(download(buffer) == Values{9, 3, 2, 1, 9});
    FAILS(PINFLOW_INVALID_INPUT, "but the shape 4", pinflow::View(values).shaped({2, 2}));
}

TEST(a_pending_download_waits_for_a_stalled_kernel_and_holds_its_buffer) {
    const Values first = pattern(large, 1), second = pattern(large, 2);
    auto x = upload(Values(large)), y = upload(second);
    pinflow::Pinned<uint32_t> pinned(gpu, large);
    std::copy(first.begin(), first.end(), pinned.begin());
    pinflow::Pinned<uint32_t> shorter(gpu, 1);
    FAILS(PINFLOW_INVALID_INPUT, "pinned buffer is 1", x.start_upload(std::move(shorter)));
    CHECK(shorter.size() == 1); // NOLINT(bugprone-use-after-move): a refusal leaves it.
    pinned = x.start_upload(std::move(pinned)).wait();

    std::optional<Stall> stall(program);
    queue.submit(x.read(), y.write(), adding());
    auto pending = y.start_download(std::move(pinned));
    CHECK(!pending.is_done());
    stall.reset();
    CHECK(copy_of(pending.wait()) == sum(first, second));
    FAILS(PINFLOW_INVALID_INPUT, "null", pending.wait());
}

TEST(a_pinned_vector_grows_and_moves_with_no_staging) {
    const Values values = pattern(large, 1);
    pinflow::PinnedVector<uint32_t> pinned(10, gpu);
    pinned.assign(values.begin(), values.end());
    auto moved = std::move(pinned);
    pinned.assign(large, 0);
    pinflow::Buffer<uint32_t> buffer(gpu, large);
    CHECK(buffer.upload(moved).route == std::string("direct"));
    CHECK(buffer.download(pinned).route == std::string("direct"));
    CHECK(copy_of(pinned) == values);
}

TEST(registered_memory_moves_directly_where_the_driver_can_pin_it) {
    Values values = pattern(large, 1);
    pinflow::Buffer<uint32_t> buffer(gpu, large);
    {
        const pinflow::Registered registered(gpu, values.data(), large * 4);
        CHECK(registered.is_pinned() == (std::strncmp(gpu.info().id, "cuda", 4) == 0));
        CHECK(registered.is_pinned() == (buffer.upload(values).route == std::string("direct")));
    }
    CHECK(download(buffer) == values);
    CHECK(buffer.upload(values).route != std::string("direct"));
}

TEST(threads_that_share_a_buffer_get_whole_contents_or_an_error) {
    const std::array<Values, 2> contents{pattern(100'000, 1), pattern(100'000, 2)};
    auto buffer = upload(contents[0]);
    std::atomic<int> wrong{0};
    const auto work = [&](size_t thread) {
        for (int done = 0; done < 50; std::this_thread::yield()) {
            try {
                buffer.upload(contents[thread]);
                const Values seen = download(buffer);
                wrong += seen != contents[0] && seen != contents[1];
                ++done;
            } catch (const pinflow::Error &error) {
                if (error.status() != PINFLOW_BUSY) return void(++wrong);
            }
        }
    };
    std::thread other(work, 1);
    work(0);
    other.join();
    CHECK(wrong == 0);
}

TEST(a_copy_on_the_device_takes_the_values_of_that_moment) {
    const Values first = pattern(large, 1), second = pattern(large, 2);
    auto from = upload(first);
    pinflow::Buffer<uint32_t> to(gpu, large), shorter(gpu, large - 1);
    to.copy_from(queue, from);
    from.upload(second);
    FAILS(PINFLOW_INVALID_INPUT, "cannot copy", shorter.copy_from(queue, from));
    CHECK(download(to) == first);
}
