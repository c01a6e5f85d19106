// A timeline of a device's work. Include <pinflow.hpp> instead.
#pragma once

#include "device.hpp"

namespace pinflow {

/// Records a device's transfers and submissions, from any thread, until it is written or destroyed.
class Trace {
public:
    /// Starts to record. A device has one trace at a time.
    explicit Trace(const Device &device)
        : handle_(detail::make<pinflow_trace>(pinflow_trace_start, device.handle())) {}

    /// Ends the recording, and writes it as JSON that ui.perfetto.dev opens.
    void write(const std::string &path) {
        detail::check(pinflow_trace_write(handle(), path.c_str()));
    }

    /// The C handle, which stays this object's.
    pinflow_trace *handle() const noexcept { return handle_.get(); }

private:
    detail::Owner<pinflow_trace> handle_;
};

} // namespace pinflow
