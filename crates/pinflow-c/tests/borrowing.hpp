// The program's own handles: pinflow orders its work with them, and leaves them as they were.
#pragma once

#include "harness.hpp"

TEST(borrowed_handles_work_after_pinflow_is_destroyed) {
    const Values first = pattern(large, 1), second = pattern(large, 2);
    void *x = program.allocate(first), *y = program.allocate(Values(large));
    {
        const Guest guest{program};
        const auto from = pinflow::Buffer<uint32_t>::borrow(guest.gpu, x, large);
        auto to = pinflow::Buffer<uint32_t>::borrow(guest.gpu, y, large);
        to.upload(second);
        guest.queue.submit(from.read(), to.write(), [&](auto stream, auto in, auto out) {
            CHECK(native(stream) == program.queue && native(in) == x && native(out) == y);
            adding()(stream, in, out);
        });
    }
    program.add(program.queue, x, y, large);
    program.finish_with(program.record(program.queue));
    CHECK(program.take(y, large) == sum(sum(first, first), second));
    CHECK(program.take(x, large) == first);
}

TEST(a_queue_waits_for_the_programs_event) {
    const Values values = pattern(5000, 1);
    void *x = program.allocate(values), *y = program.allocate(Values(5000));
    auto z = upload(Values(5000));
    const pinflow::Queue ours(gpu);
    pinflow::Pinned<uint32_t> result(gpu, 5000);

    std::optional<Stall> stall(program);
    program.add(program.queue, x, y, 5000);
    const auto event = program.record(program.queue);
    ours.wait_for(pinflow::Event::borrow(gpu, event));
    ours.submit(z.write(),
                [&](auto stream, auto to) { program.add(native(stream), y, native(to), 5000); });
    auto pending = z.start_download(std::move(result));
    CHECK(!pending.is_done());
    stall.reset();
    CHECK(copy_of(pending.wait()) == values);
    program.finish_with(event);
    CHECK(program.take(x, 5000) == program.take(y, 5000));
}

TEST(the_program_waits_for_a_queues_event) {
    const Values values = pattern(5000, 1);
    void *x = program.allocate(values);
    void *y = program.allocate(Values(5000)), *z = program.allocate(Values(5000));
    {
        const Stall stall(program);
        program.add(program.queue, x, y, 5000);
        program.wait_for(program.other_queue, queue.record());
        program.add(program.other_queue, y, z, 5000);
    }
    CHECK(program.take(z, 5000) == values);
    queue.record().wait();
    CHECK(program.take(x, 5000) == program.take(y, 5000));
}

TEST(borrowed_memory_that_is_too_short_is_refused) {
    const Values values = pattern(1024, 1);
    void *memory = program.allocate(values);
    FAILS(PINFLOW_INVALID_INPUT, "not 4100", pinflow::Buffer<uint32_t>::borrow(gpu, memory, 1025));
    CHECK(program.take(memory, 1024) == values);
}

TEST(what_another_device_made_is_refused_and_unharmed) {
    const Guest other{program};
    auto ours = upload({1, 2}), theirs = other.upload({3, 4});
    pinflow::Shared<uint32_t> shared(other.gpu, 2);
    const char *text = "another Device";
    FAILS(PINFLOW_INVALID_INPUT, text, queue.submit(theirs.read(), ours.write(), adding()));
    FAILS(PINFLOW_INVALID_INPUT, text, queue.submit(ours.read(), shared.overwrite(), adding()));
    FAILS(PINFLOW_INVALID_INPUT, text, queue.wait_for(other.queue.record()));
    const Values input(2);
    FAILS(PINFLOW_INVALID_INPUT, text,
          pinflow::Pipeline(gpu).input(input).queue(other.queue).run([](auto &) {}));
    CHECK(download(ours) == Values{1, 2} && download(theirs) == Values{3, 4});
    CHECK(copy_of(shared.host()) == Values{0, 0});
}

#ifdef __CUDACC__

TEST(a_host_address_is_not_taken_for_device_memory) {
    Values values(10);
    FAILS(PINFLOW_INVALID_INPUT, "not CUDA memory",
          pinflow::Buffer<uint32_t>::borrow(gpu, values.data(), 10));
    check(cudaGetLastError());
}

TEST(the_default_streams_can_be_borrowed) {
    const Values values = pattern(large, 1);
    for (cudaStream_t stream : {cudaStream_t{}, cudaStreamLegacy, cudaStreamPerThread}) {
        auto x = upload(values), y = upload(values);
        pinflow::Queue::borrow(gpu, stream).submit(x.read(), y.write(), adding());
        CHECK(download(y) == sum(values, values));
    }
}

/// Makes later work in CUDA's default stream wait for the program's queue.
inline void default_stream_follows(const Program &program) {
    cudaEvent_t event = program.record(program.queue);
    check(cudaStreamWaitEvent(nullptr, event));
    check(cudaEventDestroy(event));
}

TEST(borrowed_memory_waits_for_the_default_stream) {
    const Values values = pattern(5000, 1);
    void *x = program.allocate(values), *y = program.allocate(Values(5000));
    pinflow::Pinned<uint32_t> result(gpu, 5000);
    {
        std::optional<Stall> stall(program);
        default_stream_follows(program);
        program.add(nullptr, x, y, 5000);
        const auto borrowed = pinflow::Buffer<uint32_t>::borrow(gpu, y, 5000);
        auto pending = borrowed.start_download(std::move(result));
        const bool was_early = pending.is_done();
        stall.reset();
        CHECK(!was_early && copy_of(pending.wait()) == values);
    }
    CHECK(program.take(x, 5000) == program.take(y, 5000));
}

TEST(a_launch_that_forgets_its_stream_is_ordered_all_the_same) {
    const Values values = pattern(5000, 1);
    auto x = upload(values), y = upload(values);
    const pinflow::Queue ours(gpu);
    pinflow::Pinned<uint32_t> result(gpu, 5000);
    std::optional<Stall> stall(program);
    default_stream_follows(program);
    ours.submit(x.read(), y.write(), [&](auto, auto from, auto to) {
        program.add(nullptr, native(from), native(to), 5000);
    });
    auto pending = y.start_download(std::move(result));
    const bool was_early = pending.is_done();
    stall.reset();
    CHECK(!was_early && copy_of(pending.wait()) == sum(values, values));
}

TEST(a_launch_that_fails_unchecked_throws_and_poisons_its_output) {
    const auto too_many_threads = [](cudaStream_t stream) {
        add_kernel<<<1, 4096, 0, stream>>>(nullptr, nullptr, 0);
    };
    auto y = upload({1, 2});
    FAILS(PINFLOW_CALLBACK, "launch",
          queue.submit(y.write(), [&](auto stream, auto) { too_many_threads(stream.cuda()); }));
    FAILS(PINFLOW_POISONED, "launch failed", download(y));
    Values output(2);
    FAILS(PINFLOW_CALLBACK, "launch", pinflow::Pipeline(gpu).output(output).run([&](auto &step) {
        too_many_threads(step.stream().cuda());
    }));
    check(cudaGetLastError());
}

TEST(a_stream_that_is_capturing_is_refused_and_the_capture_survives) {
    auto x = upload({1}), y = upload({2});
    cudaGraph_t graph;
    check(cudaStreamBeginCapture(program.queue, cudaStreamCaptureModeGlobal));
    FAILS(PINFLOW_INVALID_INPUT, "capture", queue.submit(x.read(), y.write(), adding()));
    check(cudaStreamEndCapture(program.queue, &graph));
    check(cudaGraphDestroy(graph));
    CHECK(download(y) == Values{2});
}

#else

TEST(handles_of_another_context_and_an_unordered_queue_are_refused) {
    const own_opencl other = own_opencl_open(nullptr, nullptr);
    cl_mem memory = clCreateBuffer(other.context, 0, 4, nullptr, nullptr);
    cl_event event = program.record(other.queue);
    const char *text = "another context";
    FAILS(PINFLOW_INVALID_INPUT, text, pinflow::Queue::borrow(gpu, other.queue));
    FAILS(PINFLOW_INVALID_INPUT, text, pinflow::Buffer<uint32_t>::borrow(gpu, memory, 1));
    FAILS(PINFLOW_INVALID_INPUT, text, pinflow::Event::borrow(gpu, event));
    program.finish_with(event);
    check(clReleaseMemObject(memory));
    own_opencl_close(&other);

    cl_command_queue unordered = clCreateCommandQueue(
        program.own.context, program.own.device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, nullptr);
    if (unordered == nullptr) return void(std::puts("SKIPPED: the device has no unordered queue"));
    FAILS(PINFLOW_INVALID_INPUT, "out of order", pinflow::Queue::borrow(gpu, unordered));
    check(clReleaseCommandQueue(unordered));
}

#endif
