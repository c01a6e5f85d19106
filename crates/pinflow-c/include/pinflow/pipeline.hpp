// Upload, your step and download, overlapped in bounded memory. Include <pinflow.hpp> instead.
#pragma once

#include <exception>
#include <optional>
#include <vector>

#include "device.hpp"
#include "view.hpp"

namespace pinflow {

/// One chunk, as the step sees it. It is valid until the step returns.
class Step {
public:
    explicit Step(const pinflow_step &raw) noexcept : raw_(&raw) {}

    /// The queue to launch on.
    Stream stream() const noexcept { return Stream(raw_->stream); }

    /// The chunk of an input, which the step may change. Pushed frames come first, then
    /// what is pushed with them.
    template <class T> DevicePtr<T> input(size_t index = 0) const {
        return pick<T>(raw_->inputs, raw_->input_count, index, "input ");
    }

    /// The chunk of an output, which the step overwrites. The results of pushed frames come first.
    template <class T> DevicePtr<T> output(size_t index = 0) const {
        return pick<T>(raw_->outputs, raw_->output_count, index, "output ");
    }

    /// The chunk's number, from zero.
    size_t index() const noexcept { return raw_->index; }
    /// The position of its first record.
    size_t first() const noexcept { return raw_->first; }
    /// How many records it has. The last chunk may have fewer than the others.
    size_t records() const noexcept { return raw_->records; }

    /// Queue::submit on the step's queue, for other arrays that the kernels use.
    template <class... Args> void submit(Args &&...uses_then_function) const {
        detail::submit(raw_->queue, uses_then_function...);
    }

private:
    template <class T>
    static DevicePtr<T> pick(const pinflow_device_ptr *all, size_t count, size_t index,
                             const char *side) {
        if (index >= count) {
            throw Error(PINFLOW_OUT_OF_RANGE,
                        "the step has no " + std::string(side) + std::to_string(index));
        }
        if (all[index].dtype != detail::dtype<T>()) {
            throw Error(PINFLOW_INVALID_INPUT, side + std::to_string(index) + " is " +
                                                   pinflow_dtype_name(all[index].dtype) +
                                                   " on the device, not " +
                                                   pinflow_dtype_name(detail::dtype<T>()) +
                                                   ". Pipeline::input_as and output_as convert");
        }
        return {all[index].native, all[index].len};
    }

    const pinflow_step *raw_;
};

namespace detail {

/// Catches the step's exception, which must not unwind through the library, and rethrows it later.
class Callback {
public:
    virtual ~Callback() = default;

    static int enter(const pinflow_step *step, void *self) noexcept {
        auto &callback = *static_cast<Callback *>(self);
        try {
            callback.run(Step(*step));
            return 0;
        } catch (...) {
            callback.thrown_ = std::current_exception();
            return 1;
        }
    }

    /// Throws the step's own exception, if that is why a call failed.
    void check(pinflow_status status) {
        if (status != PINFLOW_OK && status != PINFLOW_BUSY && thrown_) {
            std::rethrow_exception(std::exchange(thrown_, nullptr));
        }
        detail::check(status);
    }

private:
    virtual void run(const Step &step) = 0;

    std::exception_ptr thrown_;
};

template <class Function> class CallbackTo final : public Callback {
    static_assert(std::is_void_v<std::invoke_result_t<Function &, const Step &>>,
                  "a result would be ignored: report a failed launch by throwing");

public:
    explicit CallbackTo(Function function) : function_(std::forward<Function>(function)) {}

private:
    void run(const Step &step) override {
        checking_launches([&] { function_(step); });
    }

    Function function_;
};

} // namespace detail

/// Takes frames for a Pipeline. Destroying it cancels what is not yet done.
class Frames {
public:
    Frames(const Frames &) = delete;
    Frames(Frames &&) noexcept = default;
    Frames &operator=(const Frames &) = delete;
    Frames &operator=(Frames &&other) noexcept {
        // The pipeline stops first, since its step may own the memory that it writes.
        handle_ = std::move(other.handle_);
        step_ = std::move(other.step_);
        return *this;
    }
    ~Frames() = default;

    /// Sends one frame, converting it on the way, and runs the step if that fills a chunk. The
    /// frame is free to change as soon as this returns.
    void push(const View &frame) { check(pinflow_frames_push(handle_.get(), &frame.raw())); }
    /// The same, with the record that Pipeline::pushed announced, such as a projection's matrix.
    void push(const View &frame, const View &other) {
        check(pinflow_frames_push_with(handle_.get(), &frame.raw(), &other.raw(), 1));
    }
    /// The same, with a record for each call of Pipeline::pushed.
    void push(const View &frame, std::initializer_list<View> others) {
        std::vector<pinflow_view> views;
        for (const View &other : others) views.push_back(other.raw());
        check(pinflow_frames_push_with(handle_.get(), &frame.raw(), views.data(), views.size()));
    }
    /// The same, for whatever makes a View. Temporaries will do, since nothing is kept.
    template <class Frame, class... Others> void push(const Frame &frame, const Others &...others) {
        push(View(frame), std::initializer_list<View>{View(others)...});
    }

    /// Waits for the oldest result that is not yet taken, and copies it to `to`, converting it. It
    /// gives false if all are taken. If that frame's chunk is not full, the step runs on what it
    /// has.
    [[nodiscard]] bool take(const ViewMut &to) { return take(to, true); }
    /// Like `take`, but gives false instead of waiting for the step's work.
    [[nodiscard]] bool try_take(const ViewMut &to) { return take(to, false); }

    /// Runs the step on the frames that are left, and waits for its work and the outputs. It throws
    /// if a result was not taken.
    Report finish() {
        auto report = detail::blank<Report>();
        check(pinflow_frames_finish(handle_.get(), &report));
        return report;
    }

private:
    friend class Pipeline;
    Frames(std::unique_ptr<detail::Callback> step, detail::Owner<pinflow_frames> handle) noexcept
        : step_(std::move(step)), handle_(std::move(handle)) {}

    bool take(const ViewMut &to, bool wait) {
        bool taken = false;
        check(pinflow_frames_take(handle_.get(), &to.raw(), wait, &taken));
        return taken;
    }

    void check(pinflow_status status) { step_ ? step_->check(status) : detail::check(status); }

    std::unique_ptr<detail::Callback> step_;
    detail::Owner<pinflow_frames> handle_;
};

/// Streams any amount of data through a step that runs on the device.
///
/// Inputs and outputs are cut along their first axis into chunks of whole records. The step is
/// called with a `const Step &` on your thread, once a chunk and in order, and only enqueues work.
/// If it throws, the transfers stop, and then the exception reaches you. Under nvcc, a launch that
/// fails throws.
class Pipeline {
public:
    /// The device, and the queue if one is given, must live until `run` or `start` is called.
    explicit Pipeline(const Device &device) noexcept : device_(device.handle()) {}
    explicit Pipeline(const Device &&) = delete;

    /// Adds an input. All inputs and outputs have the same number of records.
    Pipeline &input(const View &from) { return add(inputs_, from, 0); }
    /// Adds an input that is converted to `T` on the way in.
    template <class T> Pipeline &input_as(const View &from) {
        return add(inputs_, from, detail::dtype<T>());
    }

    /// Adds an output. It may be exactly the memory of an input. Any other overlap is refused.
    Pipeline &output(const ViewMut &to) { return add(outputs_, to, 0); }
    /// Adds an output that the step writes as `T`, and that is converted on the way out.
    template <class T> Pipeline &output_as(const ViewMut &to) {
        return add(outputs_, to, detail::dtype<T>());
    }

    /// Adds an input of which Frames::push gives `size` elements with each frame. They are `T` on
    /// the device.
    template <class T> Pipeline &pushed(size_t size) {
        pushed_.push_back({detail::dtype<T>(), size});
        return *this;
    }

    /// Gives each pushed frame a result of `size` elements, for Frames::take.
    template <class T> Pipeline &result(size_t size) {
        result_ = pinflow_record{detail::dtype<T>(), size};
        return *this;
    }

    /// Sets the records in a chunk: by default one pushed frame, and otherwise some megabytes.
    Pipeline &chunk(size_t records) noexcept {
        options_.chunk = records;
        return *this;
    }

    /// Gives the step this queue instead of a new one.
    Pipeline &queue(const Queue &queue) {
        if (!queue.handle()) throw Error(PINFLOW_INVALID_INPUT, "`queue` is null");
        options_.queue = queue.handle();
        return *this;
    }
    Pipeline &queue(const Queue &&) = delete;

    /// Runs `step` on every chunk, and returns when the outputs are complete.
    template <class Function> Report run(Function &&step) const {
        detail::CallbackTo<Function &> callback(step);
        const auto raw = options(callback);
        auto report = detail::blank<Report>();
        callback.check(pinflow_pipeline_run(device_, &raw, &report));
        return report;
    }

    /// Starts to take frames of `size` elements, which are `T` on the device and the step's first
    /// input. The memory of any other inputs and outputs is the pipeline's until it ends.
    template <class T, class Function>
    [[nodiscard]] Frames start(size_t size, Function step) const {
        auto callback = std::make_unique<detail::CallbackTo<Function>>(std::move(step));
        const auto raw = options(*callback);
        auto handle = detail::make<pinflow_frames>(pinflow_pipeline_start, device_, &raw,
                                                   detail::dtype<T>(), size);
        return {std::move(callback), std::move(handle)};
    }

private:
    template <class Side, class Memory>
    Pipeline &add(std::vector<Side> &sides, const Memory &view, pinflow_dtype dtype) {
        sides.push_back({view.raw(), dtype});
        return *this;
    }

    pinflow_pipeline_options options(detail::Callback &callback) const noexcept {
        auto raw = options_;
        raw.step = detail::Callback::enter;
        raw.user = &callback;
        raw.inputs = inputs_.data();
        raw.input_count = inputs_.size();
        raw.outputs = outputs_.data();
        raw.output_count = outputs_.size();
        raw.pushed = pushed_.data();
        raw.pushed_count = pushed_.size();
        raw.result = result_ ? &*result_ : nullptr;
        return raw;
    }

    const pinflow_device *device_;
    std::vector<pinflow_input> inputs_;
    std::vector<pinflow_output> outputs_;
    std::vector<pinflow_record> pushed_;
    std::optional<pinflow_record> result_;
    pinflow_pipeline_options options_ = detail::blank<pinflow_pipeline_options>();
};

} // namespace pinflow
