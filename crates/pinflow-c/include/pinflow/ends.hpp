// Files, packed arrays and your own functions, wherever a view is taken. Include <pinflow.hpp>
// instead.
#pragma once

#include <vector>

#include "device.hpp"
#include "view.hpp"

namespace pinflow {

/// How a source's or a sink's function is called.
enum class Calls {
    /// One at a time and in the job's order, though not always on your thread.
    serial,
    /// From many threads at once, in any order.
    parallel,
};

namespace detail {

template <class T, class Axes> pinflow_layout layout(const Axes &shape) {
    if (shape.size() > PINFLOW_MAX_RANK) {
        throw Error(PINFLOW_INVALID_INPUT, "a shape has more axes than PINFLOW_MAX_RANK");
    }
    pinflow_layout layout{dtype<T>(), static_cast<uint32_t>(shape.size()), {}};
    std::copy(shape.begin(), shape.end(), layout.shape);
    return layout;
}

/// Makes a handle that owns `function`. An exception of that function becomes the job's error.
template <class Handle, class T, class Make, class Function>
Owner<Handle> from_function(Make make_handle, const std::vector<size_t> &shape, Function function,
                            Calls calls) {
    static_assert(std::is_void_v<std::invoke_result_t<Function &, size_t, size_t, T *>>,
                  "a result would be ignored: report a failure by throwing");
    using Bytes = std::conditional_t<std::is_const_v<T>, const void, void>;
    const auto enter = [](size_t first, size_t count, Bytes *elements, void *user) noexcept -> int {
        try {
            (*static_cast<Function *>(user))(first, count, static_cast<T *>(elements));
            return 0;
        } catch (const std::exception &error) {
            return pinflow_fail(error.what());
        } catch (...) {
            return pinflow_fail("it threw what is not a std::exception");
        }
    };
    auto owned = std::make_unique<Function>(std::move(function));
    auto options = blank<pinflow_callback_options>();
    options.layout = layout<T>(shape);
    options.parallel = calls == Calls::parallel;
    options.user = owned.get();
    options.release = [](void *user) noexcept { delete static_cast<Function *>(user); };
    auto handle = make<Handle>(make_handle, +enter, &options);
    // NOLINTNEXTLINE(bugprone-unused-return-value): the handle has it now.
    owned.release();
    return handle;
}

} // namespace detail

/// Elements that are read on demand. It converts to a View, and must live until the call that is
/// given that view returns, or the pipeline that is given it has started.
class Source {
public:
    /// A file, or the files of a folder, in any format that `pinflow info` reads.
    static Source open(const std::string &path) { return open_all({path}); }

    /// Files and folders as one array. Single images are stacked, and stacks are joined.
    static Source open_all(const std::vector<std::string> &paths) { return files(paths, nullptr); }

    /// One tensor of a safetensors file or set.
    static Source open_tensor(const std::string &path, const std::string &name) {
        auto options = detail::blank<pinflow_open_options>();
        options.tensor = name.c_str();
        return files({path}, &options);
    }

    /// A headerless file of little-endian `T`s, which start at byte `offset`.
    template <class T>
    static Source open_raw(const std::string &path, const std::vector<size_t> &shape,
                           size_t offset = 0) {
        const auto layout = detail::layout<T>(shape);
        auto options = detail::blank<pinflow_open_options>();
        options.raw = &layout;
        options.raw_offset = offset;
        return files({path}, &options);
    }

    /// An array of which `read(size_t first, size_t count, T *elements)` writes any range, counted
    /// in C order. If it throws, the job ends with an Error that has the exception's text.
    template <class T, class Function>
    static Source from_function(const std::vector<size_t> &shape, Function read,
                                Calls calls = Calls::serial) {
        return Source(detail::from_function<pinflow_source, T>(pinflow_source_from_function, shape,
                                                               std::move(read), calls));
    }

    /// The length of each axis.
    std::vector<size_t> shape() const {
        const auto view = raw();
        return {view.shape, view.shape + view.rank};
    }

    /// The element type.
    pinflow_dtype dtype() const { return raw().dtype; }

    /// Lines to show to the user, on what the files hold that is not read, or is read as a guess.
    std::string notices() const { return pinflow_source_notices(handle()); }

    // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
    operator View() const & { return View(raw()); }
    operator View() const && = delete;

    /// The C handle, which stays this object's.
    pinflow_source *handle() const noexcept { return handle_.get(); }

private:
    friend class Packed;
    explicit Source(detail::Owner<pinflow_source> handle) noexcept : handle_(std::move(handle)) {}

    static Source files(const std::vector<std::string> &paths,
                        const pinflow_open_options *options) {
        std::vector<const char *> names(paths.size());
        std::transform(paths.begin(), paths.end(), names.begin(),
                       [](const std::string &path) { return path.c_str(); });
        return Source(
            detail::make<pinflow_source>(pinflow_source_open, names.data(), names.size(), options));
    }

    pinflow_view raw() const {
        pinflow_view view{};
        detail::check(pinflow_source_view(handle(), &view));
        return view;
    }

    detail::Owner<pinflow_source> handle_;
};

/// An array that is packed without loss in pinned memory, so that fewer bytes cross the link each
/// time that it is sent.
class Packed : public Source {
public:
    /// Reads all of `from`, and keeps nothing of it.
    Packed(const Device &device, const View &from) : Packed(device, from, 0) {}

    /// Its size as packed.
    size_t bytes() const noexcept { return bytes_; }

private:
    Packed(const Device &device, const View &from, size_t bytes)
        : Source(detail::make<pinflow_source>(pinflow_source_pack, device.handle(), &from.raw(),
                                              &bytes)),
          bytes_(bytes) {}

    size_t bytes_;
};

/// How a file is written, as in pinflow_create_options.
struct CreateOptions {
    /// The files that the job reads, whose spacing and origin are kept.
    const Source *like = nullptr;
    /// Whether the commit waits for the disk.
    bool sync = true;
};

/// Takes elements as they arrive. It converts to a ViewMut, as a Source does to a View.
class Sink {
public:
    /// Starts a file of `T`s in the format of its extension. It appears only at `commit`.
    template <class T>
    static Sink create(const std::string &path, const std::vector<size_t> &shape,
                       const CreateOptions &options = {}) {
        const auto layout = detail::layout<T>(shape);
        auto raw = detail::blank<pinflow_create_options>();
        raw.like = options.like ? options.like->handle() : nullptr;
        raw.no_sync = !options.sync;
        return Sink(detail::make<pinflow_sink>(pinflow_sink_create, path.c_str(), &layout, &raw));
    }

    /// An array of which `write(size_t first, size_t count, const T *elements)` gets each range
    /// once. If it throws, the job ends with an Error that has the exception's text.
    template <class T, class Function>
    static Sink from_function(const std::vector<size_t> &shape, Function write,
                              Calls calls = Calls::serial) {
        return Sink(detail::from_function<pinflow_sink, const T>(pinflow_sink_from_function, shape,
                                                                 std::move(write), calls));
    }

    /// Gives a file its name, once the job has ended. Without this the file is removed.
    void commit() { detail::check(pinflow_sink_commit(handle())); }

    operator ViewMut() & {
        pinflow_view_mut view{};
        detail::check(pinflow_sink_view(handle(), &view));
        // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
        return ViewMut(view);
    }

    /// The C handle, which stays this object's.
    pinflow_sink *handle() const noexcept { return handle_.get(); }

private:
    explicit Sink(detail::Owner<pinflow_sink> handle) noexcept : handle_(std::move(handle)) {}

    detail::Owner<pinflow_sink> handle_;
};

} // namespace pinflow
