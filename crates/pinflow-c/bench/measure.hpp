// Times a job as `pinflow bench` does, and prints the result as JSON for bench/run.py.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

struct Measurement {
    size_t bytes = 0;
    /// The median run.
    double seconds = 0;
    /// The mean run, over all threads.
    double cpu_seconds = 0;
    /// The most that the job added to the process's resident memory.
    size_t peak_host_bytes = 0;
    double first_seconds = 0;

    std::string json() const {
        char text[256];
        std::snprintf(text, sizeof text,
                      R"({"bytes": %zu, "seconds": %g, "cpu_seconds": %g, )"
                      R"("peak_host_bytes": %zu, "first_seconds": %g})",
                      bytes, seconds, cpu_seconds, peak_host_bytes, first_seconds);
        return text;
    }
};

/// Samples the process's resident memory on another thread.
class MemoryWatch {
public:
    ~MemoryWatch() { stop(); }

    /// The bytes by which the highest sample exceeds the first.
    size_t stop() {
        running_ = false;
        if (sampler_.joinable()) sampler_.join();
        return std::max(highest_, resident_bytes()) - first_;
    }

private:
    static size_t resident_bytes() {
        size_t mapped = 0;
        size_t resident = 0;
        std::ifstream("/proc/self/statm") >> mapped >> resident;
        return resident * size_t(sysconf(_SC_PAGESIZE));
    }

    void sample() {
        while (running_) {
            highest_ = std::max(highest_, resident_bytes());
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
    }

    const size_t first_ = resident_bytes();
    size_t highest_ = first_;
    std::atomic<bool> running_{true};
    std::thread sampler_{&MemoryWatch::sample, this};
};

/// Times `runs` runs of a job, after a first run and a warm-up run that give its memory. `prepare`
/// runs before each, and is not timed.
template <class Prepare, class Job>
Measurement measure(size_t bytes, size_t runs, Prepare prepare, Job job) {
    Measurement result;
    const auto once = [&] {
        prepare();
        const std::clock_t cpu_start = std::clock();
        const auto start = std::chrono::steady_clock::now();
        job();
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        result.cpu_seconds += double(std::clock() - cpu_start) / CLOCKS_PER_SEC / double(runs);
        return elapsed.count();
    };
    MemoryWatch memory;
    result.bytes = bytes;
    result.first_seconds = once();
    once();
    result.peak_host_bytes = memory.stop();
    result.cpu_seconds = 0;
    std::vector<double> times(runs);
    std::generate(times.begin(), times.end(), once);
    std::sort(times.begin(), times.end());
    result.seconds = times[runs / 2];
    return result;
}
