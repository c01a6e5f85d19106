// A list of tests, their checks, and what each test starts with.
#pragma once

#include <cstdio>
#include <cstring>

#include "program.hpp"

/// An odd count of values that goes round the staging ring more than once.
constexpr size_t large = 1'200'001;

inline pinflow::DeviceOptions small_staging() {
    pinflow::DeviceOptions options;
    options.staging = 2 << 20;
    return options;
}

/// pinflow as a guest in the program's context and queue.
struct Guest {
    const Program &program;
    pinflow::Device gpu = program.device(small_staging());
    pinflow::Queue queue = pinflow::Queue::borrow(gpu, program.queue);

    pinflow::Buffer<uint32_t> upload(const Values &values) const {
        pinflow::Buffer<uint32_t> buffer(gpu, values.size());
        buffer.upload(values);
        buffer.wait();
        return buffer;
    }

    /// The function of a submission that adds its first array to its second.
    auto adding() const {
        return [this](auto stream, auto x, auto y) {
            program.add(native(stream), native(x), native(y), y.size());
        };
    }
};

inline Values download(const pinflow::Buffer<uint32_t> &buffer) {
    Values values(buffer.size());
    buffer.download(values);
    return values;
}

/// Values that differ with position and seed, so that no stale or shifted copy passes.
inline Values pattern(size_t count, uint32_t seed) {
    Values values(count);
    for (size_t i = 0; i < count; ++i) values[i] = (uint32_t(i) * 2654435761U >> 12) + seed;
    return values;
}

inline Values sum(Values x, const Values &y) {
    for (size_t i = 0; i < x.size(); ++i) x[i] += y[i];
    return x;
}

template <class Elements> Values copy_of(const Elements &all) { return {all.begin(), all.end()}; }

inline void require(bool holds, const char *file, int line) {
    if (!holds) throw std::logic_error(std::string(file) + ":" + std::to_string(line));
}

template <class Call> bool fails(pinflow_status status, const char *text, Call call) {
    try {
        call();
    } catch (const pinflow::Error &error) {
        if (error.status() == status && std::strstr(error.what(), text)) return true;
        std::printf("status %d: %s\n", error.status(), error.what());
    }
    return false;
}

#define CHECK(...) require(__VA_ARGS__, __FILE__, __LINE__)
#define FAILS(status, text, ...) CHECK(fails(status, text, [&] { (void)(__VA_ARGS__); }))

/// An exception of the program's own, which must arrive as it was thrown.
struct Mistake {};

template <class Call> bool throws_mistake(Call call) {
    try {
        call();
    } catch (const Mistake &) {
        return true;
    }
    return false;
}

struct Test : Guest {
    using Run = void (*)(const Program &);
    static inline std::vector<std::pair<const char *, Run>> all;

    template <class Body> static bool enlist(const char *name) {
        all.emplace_back(name, [](const Program &own) { Body{{{own}}}.run(); });
        return true;
    }
};

/// The body sees the members of Guest.
#define TEST(name)                                                                                 \
    struct name : Test {                                                                           \
        void run();                                                                                \
    };                                                                                             \
    inline const bool name##_enlisted = Test::enlist<name>(#name);                                 \
    inline void name::run()
