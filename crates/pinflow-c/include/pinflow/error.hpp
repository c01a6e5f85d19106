// Errors as exceptions, and ownership of the C handles. Include <pinflow.hpp> instead.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "../pinflow.h"

namespace pinflow {

/// A failure, with a message meant for the user.
class Error : public std::runtime_error {
public:
    Error(pinflow_status status, const std::string &message)
        : std::runtime_error(message), status_(status) {}

    /// What went wrong, such as PINFLOW_OUT_OF_MEMORY.
    pinflow_status status() const noexcept { return status_; }

private:
    pinflow_status status_;
};

/// What a transfer or a longer job did.
using Report = pinflow_report;

namespace detail {

inline void check(pinflow_status status) {
    if (status != PINFLOW_OK) throw Error(status, pinflow_error_message());
}

struct Destroy {
    void operator()(pinflow_device *handle) const noexcept { pinflow_device_destroy(handle); }
    void operator()(pinflow_queue *handle) const noexcept { pinflow_queue_destroy(handle); }
    void operator()(pinflow_event *handle) const noexcept { pinflow_event_destroy(handle); }
    void operator()(pinflow_array *handle) const noexcept { pinflow_array_destroy(handle); }
    void operator()(pinflow_pinned *handle) const noexcept { pinflow_pinned_destroy(handle); }
    void operator()(pinflow_registered *it) const noexcept { pinflow_registered_destroy(it); }
    void operator()(pinflow_shared *handle) const noexcept { pinflow_shared_destroy(handle); }
    void operator()(pinflow_host_view *view) const noexcept { pinflow_host_view_destroy(view); }
    void operator()(pinflow_feed *handle) const noexcept { pinflow_feed_destroy(handle); }
    void operator()(pinflow_frames *handle) const noexcept { pinflow_frames_destroy(handle); }
    void operator()(pinflow_trace *handle) const noexcept { pinflow_trace_destroy(handle); }
    void operator()(pinflow_source *handle) const noexcept { pinflow_source_destroy(handle); }
    void operator()(pinflow_sink *handle) const noexcept { pinflow_sink_destroy(handle); }
    /// Only an exception leaves a submission open.
    void operator()(pinflow_submission *it) const noexcept { pinflow_submission_end(it, false); }
};

template <class Handle> using Owner = std::unique_ptr<Handle, Destroy>;

/// Calls a C function whose last argument gets a new handle.
template <class Handle, class Make, class... Args> Owner<Handle> make(Make make, Args... args) {
    Handle *handle = nullptr;
    check(make(args..., &handle));
    return Owner<Handle>(handle);
}

/// A versioned struct with every field at its default.
template <class Struct> Struct blank() noexcept {
    Struct value{};
    value.struct_size = sizeof value;
    return value;
}

/// Calls a C function whose last argument is a versioned struct to fill.
template <class Struct, class Fill, class... Args> Struct ask(Fill fill, Args... args) {
    auto value = blank<Struct>();
    check(fill(args..., &value));
    return value;
}

} // namespace detail
} // namespace pinflow
