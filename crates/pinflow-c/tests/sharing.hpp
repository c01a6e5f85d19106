// Shared arrays, their host views, and the allocator for std::vector.
#pragma once

#include "harness.hpp"

TEST(a_launch_while_a_host_view_is_held_is_refused_and_changes_nothing) {
    const auto ones = upload({1, 1, 1});
    pinflow::Shared<uint32_t> shared(gpu, 3);
    {
        const auto view = shared.host_mut();
        view[1] = 5;
        FAILS(PINFLOW_BUSY, "host view", queue.submit(ones.read(), shared.write(), adding()));
        FAILS(PINFLOW_BUSY, "host view", shared.push_back(1));
        FAILS(PINFLOW_BUSY, "host view", shared.host());
        CHECK(copy_of(view) == Values{0, 5, 0});
    }
    queue.submit(ones.read(), shared.write(), [&](auto stream, auto x, auto y) {
        FAILS(PINFLOW_BUSY, "still open", shared.host());
        adding()(stream, x, y);
    });
    CHECK(copy_of(shared.host()) == Values{1, 6, 1});
}

TEST(a_shared_array_grows_and_keeps_what_either_side_wrote) {
    const Values first = pattern(5000, 1), more = pattern(large, 2);
    const auto x = upload(first);
    pinflow::Shared<uint32_t> shared(gpu);
    shared.extend(first.data(), first.size());
    shared.prefetch_to_device();
    queue.submit(x.read(), shared.write(), adding());
    shared.extend(more.data(), more.size());
    shared.resize(shared.size() + 1);
    shared.prefetch_to_host();
    Values expected = sum(first, first);
    expected.insert(expected.end(), more.begin(), more.end());
    expected.push_back(0);
    CHECK(copy_of(shared.host()) == expected && shared.info().len == shared.size());
}

TEST(an_overwrite_of_a_range_keeps_the_rest_and_one_past_the_end_is_refused) {
    const auto x = upload({7, 8});
    pinflow::Shared<uint32_t> shared(gpu, 4);
    const auto copying = [&](auto stream, auto from, auto to) {
        program.copy(native(stream), native(from), native(to), 2);
    };
    shared.host_overwrite({3, 1})[0] = 9;
    queue.submit(x.read(), shared.overwrite({0, 2}), copying);
    FAILS(PINFLOW_OUT_OF_RANGE, "of 4", queue.submit(x.read(), shared.overwrite({3, 2}), copying));
    FAILS(PINFLOW_OUT_OF_RANGE, "of 4", shared.host({SIZE_MAX, 2}));
    CHECK(copy_of(shared.host({1, 3})) == Values{8, 0, 9});
}

TEST(a_lasting_address_lasts_and_adopted_memory_is_the_hosts_side) {
    Values own{1, 2, 3};
    const auto x = upload(own);
    pinflow::SharedOptions options;
    options.adopt = own.data();
    options.lasting_address = true;
    pinflow::Shared<uint32_t> shared(gpu, 3, options);
    queue.submit(x.read(), shared.write(), adding());
    FAILS(PINFLOW_OUT_OF_RANGE, "lasting address", shared.reserve(4));
    const auto view = shared.host();
    CHECK(view.data() == own.data() && own == Values{2, 4, 6});
}

TEST(a_shared_vector_works_in_place_or_points_to_shared) {
    const auto device = gpu.info();
    pinflow::SharedOptions coherent;
    coherent.coherent = true;
    try {
        const pinflow::Shared<uint32_t> proof(gpu, 1, coherent);
    } catch (const pinflow::Error &) {
        FAILS(PINFLOW_UNSUPPORTED, "Use pinflow::Shared", pinflow::SharedVector<uint32_t>(gpu));
        return void(std::printf("%s has no coherent memory, and says so\n", device.name));
    }
    const Values values = pattern(large, 1);
    pinflow::SharedVector<uint32_t> x(values.begin(), values.end(), gpu), y(x.get_allocator());
    queue.submit(pinflow::overwrite(y), [](auto, auto none) { CHECK(none.size() == 0); });
    y = x;
    y.reserve(large + 100);
    const uint32_t *address = y.data();
    queue.submit(pinflow::read(x), pinflow::write(y), adding());
    pinflow::wait(y);
    CHECK(copy_of(y) == sum(values, values) && y.data() == address);
    CHECK(gpu.info().bytes_uploaded + gpu.info().bytes_downloaded == 0);
}

TEST(an_exception_in_a_submission_poisons_only_what_it_was_to_write) {
    auto x = upload({1, 2}), y = upload({3, 4});
    pinflow::Shared<uint32_t> shared(gpu, 2);
    CHECK(throws_mistake([&] {
        queue.submit(x.read(), y.write(), shared.write({1, 1}),
                     [](auto, auto, auto, auto) { throw Mistake(); });
    }));
    FAILS(PINFLOW_POISONED, "launch failed", download(y));
    FAILS(PINFLOW_POISONED, "launch failed", shared.host());
    y.upload(pinflow::View(Values{5, 6}.data(), {2}));
    shared.host_overwrite({1, 1})[0] = 7;
    CHECK(download(x) == Values{1, 2} && download(y) == Values{5, 6});
    CHECK(copy_of(shared.host()) == Values{0, 7});
}
