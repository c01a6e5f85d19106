// Times uploads from pageable memory: upload BYTES. bench/run.py builds and runs it.
#include <pinflow.hpp>

#include <cstdint>
#include <numeric>

#include "measure.hpp"

int main(int argc, char **argv) try {
    if (argc != 2) throw std::invalid_argument("usage: upload BYTES");
    const size_t bytes = std::stoull(argv[1]);
    std::vector<uint32_t> values(bytes / sizeof(uint32_t));
    std::iota(values.begin(), values.end(), 1);
    const auto gpu = pinflow::Device::best();
    pinflow::Buffer<uint32_t> buffer(gpu, values.size());
    const auto upload = [&] {
        buffer.upload(values);
        buffer.wait();
    };
    const Measurement uploads = measure(
        bytes, 9, [] {}, upload);

    std::vector<uint32_t> arrived(values.size());
    buffer.download(arrived);
    if (arrived != values) throw std::runtime_error("the round trip changed the values");
    std::printf("{\"job\": \"Pageable, up\", \"measurement\": %s}\n", uploads.json().c_str());
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
