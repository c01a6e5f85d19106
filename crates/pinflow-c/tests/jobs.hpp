// Pipelines and feeds.
#pragma once

#include <fstream>

#include "harness.hpp"

TEST(a_step_gets_each_chunk_with_its_index_and_true_length) {
    constexpr size_t records = 1003, width = 500, chunk = 100;
    const Values first = pattern(records * width, 1), second = pattern(records * width, 2);
    const std::vector<double> doubles(second.begin(), second.end());
    std::vector<uint64_t> output(first.size());
    auto total = upload(Values(width));
    size_t steps = 0;
    const auto step = [&](const pinflow::Step &next) {
        const auto x = next.input<uint32_t>(0), y = next.input<uint32_t>(1);
        CHECK(next.index() == steps && next.first() == steps * chunk);
        CHECK(next.records() == (++steps == 11 ? 3 : chunk) && x.size() == next.records() * width);
        CHECK(native(next.stream()) == program.queue);
        FAILS(PINFLOW_INVALID_INPUT, "is uint32 on the device, not uint64",
              next.output<uint64_t>());
        FAILS(PINFLOW_OUT_OF_RANGE, "no input 2", next.input<uint32_t>(2));
        adding()(next.stream(), x, y);
        program.copy(program.queue, native(y), native(next.output<uint32_t>()), y.size());
        next.submit(total.write(), [&](auto stream, auto to) { adding()(stream, x, to); });
    };
    const auto report = pinflow::Pipeline(gpu)
                            .input(pinflow::View(first).shaped({records, width}))
                            .input_as<uint32_t>(pinflow::View(doubles).shaped({records, width}))
                            .output_as<uint32_t>(pinflow::ViewMut(output).shaped({records, width}))
                            .chunk(chunk)
                            .queue(queue)
                            .run(step);
    Values expected(width);
    for (size_t i = 0; i < steps * width; ++i) {
        expected[i % width] += first[i / width * chunk * width + i % width];
    }
    CHECK(steps == 11 && report.records == records && download(total) == expected);
    CHECK(std::equal(output.begin(), output.end(), sum(first, second).begin()));
}

TEST(an_exception_in_a_step_reaches_the_caller_once_the_transfers_have_stopped) {
    size_t fail_at = 5;
    const auto step = [&](const pinflow::Step &next) {
        if (next.index() == fail_at) throw Mistake();
        const auto x = next.input<uint32_t>(), y = next.output<uint32_t>();
        program.copy(native(next.stream()), native(x), native(y), x.size());
    };
    // Unwinding frees the vectors, so a transfer that went on would use freed memory.
    const auto copy = [&] {
        const Values input = pattern(large, 1);
        Values output(large);
        pinflow::Pipeline(gpu).input(input).output(output).chunk(100'000).run(step);
        CHECK(output == input);
    };
    CHECK(throws_mistake(copy));
    fail_at = SIZE_MAX;
    copy();
}

TEST(a_pipeline_works_in_place_and_refuses_any_other_overlap) {
    const Values values = pattern(large, 1);
    Values memory = values;
    const auto twice = [&](const pinflow::Step &next) {
        const auto x = next.input<uint32_t>(), y = next.output<uint32_t>();
        program.copy(native(next.stream()), native(x), native(y), x.size());
        adding()(next.stream(), x, y);
    };
    const pinflow::View front(memory.data(), {large - 1000});
    const pinflow::ViewMut back(memory.data() + 1000, {large - 1000});
    FAILS(PINFLOW_INVALID_INPUT, "output 0 overlaps input 0",
          pinflow::Pipeline(gpu).input(front).output(back).run(twice));
    FAILS(PINFLOW_INVALID_INPUT, "outputs 0 and 1 overlap",
          pinflow::Pipeline(gpu).input(values).output(memory).output(memory).run(twice));
    auto sink = pinflow::Sink::create<uint32_t>("twice.npy", {large});
    FAILS(PINFLOW_INVALID_INPUT, "outputs 0 and 1 overlap",
          pinflow::Pipeline(gpu).input(values).output(sink).output(sink).run(twice));
    const std::array<const uint32_t *, 2> swapped{memory.data() + 10, memory.data()};
    FAILS(PINFLOW_INVALID_INPUT, "output 0 overlaps input 0",
          pinflow::Pipeline(gpu)
              .input(pinflow::View::of_records(swapped.data(), {2, 10}))
              .output({memory.data(), {2, 10}})
              .run(twice));
    CHECK(memory == values);
    pinflow::Pipeline(gpu).input(memory).output(memory).chunk(50'000).run(twice);
    CHECK(memory == sum(values, values));
}

TEST(pushed_frames_may_be_refilled_at_once_and_a_wrong_one_is_only_refused) {
    constexpr size_t count = 10, size = 20'000;
    Values output(count * size), expected, frame;
    auto frames = pinflow::Pipeline(gpu)
                      .output(pinflow::ViewMut(output).shaped({count, size}))
                      .chunk(4)
                      .start<uint32_t>(size, [&](const pinflow::Step &next) {
                          program.copy(native(next.stream()), native(next.input<uint32_t>()),
                                       native(next.output<uint32_t>()), next.records() * size);
                      });
    for (uint32_t i = 0; i < count; ++i) {
        frame = pattern(size, i);
        FAILS(PINFLOW_INVALID_INPUT, "the frame is", frames.push({frame.data(), {size - 1}}));
        frames.push(frame);
        expected.insert(expected.end(), frame.begin(), frame.end());
    }
    CHECK(frames.finish().records == count && output == expected);
}

TEST(each_result_comes_from_its_frame_and_what_was_pushed_with_it) {
    constexpr size_t size = 12;
    auto frames =
        pinflow::Pipeline(gpu).pushed<uint32_t>(size).result<uint32_t>(size).start<uint32_t>(
            size, [&](const pinflow::Step &next) {
                const auto out = next.output<uint32_t>();
                CHECK(next.records() == 1);
                program.copy(native(next.stream()), native(next.input<uint32_t>(0)), native(out),
                             size);
                adding()(next.stream(), next.input<uint32_t>(1), out);
            });
    Values result(size);
    CHECK(!frames.try_take(result));
    for (uint32_t i = 0; i < 9; ++i) {
        const Values frame = pattern(size, i);
        const std::vector<double> matrix(size, 100.0 * i);
        FAILS(PINFLOW_INVALID_INPUT, "1 other records, not 0", frames.push(frame));
        FAILS(PINFLOW_INVALID_INPUT, "not 2", frames.push(frame, {matrix, matrix}));
        frames.push(frame, matrix);
        CHECK(i == 0 || (frames.take(result) && result == pattern(size, 101 * (i - 1))));
    }
    CHECK(frames.take(result) && result == pattern(size, 808) && !frames.take(result));
    CHECK(frames.finish().records == 9);
}

TEST(a_push_takes_temporaries_and_a_matrix_of_rows) {
    constexpr size_t size = 6;
    auto frames =
        pinflow::Pipeline(gpu).pushed<uint32_t>(size).result<uint32_t>(size).start<uint32_t>(
            size, [&](const pinflow::Step &next) {
                program.copy(native(next.stream()), native(next.input<uint32_t>(1)),
                             native(next.output<uint32_t>()), size);
            });
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): as C programs keep their matrices.
    const double matrix[2][3] = {{1, 2, 3}, {4, 5, 6}};
    frames.push(pattern(size, 0), matrix);
    frames.push(pattern(size, 0), pattern(size, 9));
    Values result(size);
    CHECK(frames.take(result) && result == Values({1, 2, 3, 4, 5, 6}));
    CHECK(frames.take(result) && result == pattern(size, 9));
}

TEST(an_exception_in_a_pushed_step_ends_the_pipeline) {
    const Values frame(100);
    auto frames =
        pinflow::Pipeline(gpu).chunk(1).start<float>(100, [](auto &) { throw Mistake(); });
    CHECK(throws_mistake([&] { frames.push(frame); }));
    FAILS(PINFLOW_CALLBACK, "chunk 0", frames.push(frame));
    FAILS(PINFLOW_CALLBACK, "chunk 0", frames.finish());
}

TEST(replacing_frames_stops_their_pipeline_before_it_frees_their_step) {
    const auto start = [&] {
        auto output = std::make_shared<Values>(2 * large);
        return pinflow::Pipeline(gpu)
            .output(pinflow::ViewMut(*output).shaped({2, large}))
            .chunk(1)
            .start<uint32_t>(large, [this, output](const pinflow::Step &next) {
                program.copy(native(next.stream()), native(next.input<uint32_t>()),
                             native(next.output<uint32_t>()), large);
            });
    };
    const Values frame = pattern(large, 1);
    auto frames = start(), next = start();
    frames.push(frame);
    frames = std::move(next);
    frames.push(frame);
    CHECK(frames.finish().records == 1);
}

TEST(a_feed_that_has_failed_does_not_then_seem_to_have_ended) {
    pinflow::DeviceOptions options;
    options.memory = 1 << 20;
    const auto small = pinflow::Device::open("host", options);
    const Values values(size_t{1} << 20);
    pinflow::Feed<uint32_t> feed(small, pinflow::View(values).shaped({16, 1 << 16}), {});
    std::vector<pinflow::Batch<uint32_t>> kept;
    const auto keep_all = [&] {
        for (auto &batch : feed) kept.push_back(std::move(batch));
    };
    FAILS(PINFLOW_OUT_OF_MEMORY, "no room", keep_all());
    kept.clear();
    FAILS(PINFLOW_OUT_OF_MEMORY, "no room", feed.next());
}

TEST(a_range_for_gets_every_record_each_epoch_with_its_label) {
    constexpr size_t count = 10, size = 3000;
    std::vector<Values> images;
    std::vector<const uint32_t *> table;
    std::vector<uint8_t> labels;
    for (uint32_t i = 0; i < count; ++i) {
        table.push_back(images.emplace_back(pattern(size, i)).data());
        labels.push_back(uint8_t(i + 100));
    }
    pinflow::FeedOptions options;
    options.order = pinflow::Order::shuffled(1);
    options.epochs = 3;
    options.batch_size = 4;
    options.cache = 1 << 20;
    const auto stack = pinflow::View::of_records(table.data(), {count, size});
    pinflow::Feed<uint32_t, uint32_t> feed(gpu, stack, labels, options);
    std::vector<size_t> visits;
    for (const auto &batch : feed) {
        Values pixels, names;
        for (const size_t index : batch.indices) {
            pixels.insert(pixels.end(), images[index].begin(), images[index].end());
            names.push_back(labels[index]);
            visits.push_back(index);
        }
        CHECK(download(batch.get()) == pixels && download(batch.get<1>()) == names);
    }
    CHECK(visits.size() == 30 && !std::is_sorted(visits.begin(), visits.begin() + count));
    for (size_t i = 0; i < count; ++i) CHECK(std::count(visits.begin(), visits.end(), i) == 3);
    CHECK(feed.report().cache_hits == 20);
}

TEST(a_feed_gives_what_is_requested_and_its_batches_outlive_it_and_its_input) {
    std::vector<pinflow::Batch<uint32_t>> kept;
    {
        const Values values{10, 11, 12};
        pinflow::FeedOptions options;
        options.order = pinflow::Order::requested();
        options.batch_size = 2;
        pinflow::Feed<uint32_t> feed(gpu, values, options);
        CHECK(!feed.next());
        FAILS(PINFLOW_OUT_OF_RANGE, "3", feed.request({0, 3}));
        feed.request({2, 2, 0});
        for (auto &batch : feed) kept.push_back(std::move(batch));
        feed.request({1, 1, 1});
    }
    CHECK(kept.size() == 2 && download(kept[0].get()) == Values{12, 12});
    CHECK(download(kept[1].get()) == Values{10});
}

TEST(a_feed_resumes_a_block_shuffle_where_another_left_off) {
    const Values values = pattern(24, 1);
    pinflow::FeedOptions options;
    options.order = pinflow::Order::shuffled_blocks(3, 4);
    options.epochs = 2;
    const auto visits = [&](size_t most) {
        std::vector<size_t> indices;
        pinflow::Feed<uint32_t> feed(gpu, values, options);
        for (const auto &batch : feed) {
            indices.push_back(batch.indices[0]);
            if (indices.size() == most) break;
        }
        return std::pair(indices, feed.position());
    };
    const auto whole = visits(SIZE_MAX).first;
    CHECK(whole.size() == 48 && !std::is_sorted(whole.begin(), whole.begin() + 24));
    for (size_t i = 0; i < whole.size(); ++i) CHECK(whole[i] / 4 == whole[i / 4 * 4] / 4);
    options.resume = visits(30).second;
    CHECK(options.resume.epoch == 1 && options.resume.offset == 6);
    CHECK(visits(SIZE_MAX).first == std::vector<size_t>(whole.begin() + 30, whole.end()));
}

TEST(shards_of_a_feed_are_disjoint_and_equally_long) {
    const Values values{10, 11, 12, 13, 14};
    pinflow::FeedOptions options;
    options.batch_size = 5;
    options.world_size = 2;
    const auto shard = [&](size_t rank) {
        options.rank = rank;
        Values seen;
        for (auto &batch : pinflow::Feed<uint32_t>(gpu, values, options))
            seen = download(batch.get());
        return seen;
    };
    CHECK(shard(0) == Values{10, 12} && shard(1) == Values{11, 13});
    FAILS(PINFLOW_INVALID_INPUT, "no rank 2 among 2", shard(2));
}

TEST(a_feed_pins_its_input_only_when_that_route_is_asked_for) {
    const auto host = pinflow::Device::open("host");
    const Values values = pattern(4 << 16, 1);
    const auto route_taken = [&](pinflow::Route route) {
        pinflow::FeedOptions options;
        options.route = route;
        pinflow::Feed<uint32_t> feed(host, pinflow::View(values).shaped({4, 1 << 16}), options);
        while (feed.next()) continue;
        return std::string(feed.report().route);
    };
    CHECK(route_taken(pinflow::Route::automatic) != "registered");
    CHECK(route_taken(pinflow::Route::staged) == "staged");
    CHECK(route_taken(pinflow::Route::registered) == "registered");
    FAILS(PINFLOW_INVALID_INPUT, "9 is not a route", route_taken(pinflow::Route(9)));
}

TEST(a_trace_holds_the_transfers_and_survives_a_bad_path) {
    pinflow::Trace trace(gpu);
    FAILS(PINFLOW_INVALID_INPUT, "trace", pinflow::Trace(gpu));
    download(upload(pattern(large, 1)));
    FAILS(PINFLOW_IO, "no/such/folder.json", trace.write("no/such/folder.json"));
    std::ofstream("trace.json") << "earlier";
    std::ifstream earlier("trace.json");
    trace.write("trace.json");
    FAILS(PINFLOW_INVALID_INPUT, "has ended", trace.write("trace.json"));
    std::string json;
    CHECK(earlier >> json && json == "earlier");
    std::getline(std::ifstream("trace.json"), json, '\0');
    CHECK(std::remove("trace.json") == 0);
    for (const char *span : {R"("name":"fill")", R"("name":"drain")"}) {
        CHECK(json.find(span) != std::string::npos);
    }
}
