// pinflow: moves data between host and GPU at link speed, in bounded memory, without races.
//
// Errors    A call that can fail returns a pinflow_status, and pinflow_error_message() says why.
//           A handle that it was to make is then NULL. Pointers may be NULL only where stated.
// Handles   Each is destroyed once, when no call is using it, in any order. Destroying NULL does
//           nothing. Native handles that you lend are never destroyed.
// Threads   Any thread may call with any handle, at any time. A call that conflicts with another,
//           with an open submission or with a host view fails with PINFLOW_BUSY and does nothing.
// Options   Zero the struct and set struct_size to its sizeof, so that it works with other
//           releases of the library. Zero is each field's default. Reports and infos need
//           struct_size too.
// Sizes     Lengths and positions count elements, unless they are said to be bytes.

#ifndef PINFLOW_H
#define PINFLOW_H

// Generated from the crate pinflow-c by `.ci/c header`. Edit that, not this.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if SIZE_MAX < UINT64_MAX
#error "pinflow needs a 64-bit target"
#endif

// The most axes that a view has.
#define PINFLOW_MAX_RANK 6

// Device memory. It remembers its last writer and its readers, so a use on any queue waits for
// exactly those. `pinflow_submission_begin` gives its native pointer.
typedef struct pinflow_array pinflow_array;

// One GPU, or the CPU, with its copy queues and memory pools. Open each device once: an array or
// a queue works only with the opening that made it. The device closes when this handle and
// everything made from it have been destroyed.
typedef struct pinflow_device pinflow_device;

// A point in a queue. You need one only to order work that is outside any submission.
typedef struct pinflow_event pinflow_event;

// Gives batches of records on the device, with the next ones always on their way.
typedef struct pinflow_feed pinflow_feed;

// A pipeline that is given its frames one at a time.
typedef struct pinflow_frames pinflow_frames;

// The CPU's access to a shared array. Every other use of the array fails until it is destroyed.
typedef struct pinflow_host_view pinflow_host_view;

// Page-locked host memory, which the device reads and writes with no copy by the CPU. Where the
// driver refuses to pin, it works at the speed of ordinary memory, and the device has a notice.
typedef struct pinflow_pinned pinflow_pinned;

// Work that runs on a device in order: a CUDA stream, or an OpenCL command queue.
typedef struct pinflow_queue pinflow_queue;

// Your own memory, page-locked for as long as this lives.
typedef struct pinflow_registered pinflow_registered;

// A growable array that both the CPU and kernels use. Each side asks to read, write or overwrite
// it, and only stale bytes that are needed move. If the device shares the host's memory, none do.
typedef struct pinflow_shared pinflow_shared;

// Takes elements as they arrive: into a file, or by your function.
typedef struct pinflow_sink pinflow_sink;

// Elements that are read on demand: from files, from a packed array, or by your function.
typedef struct pinflow_source pinflow_source;

// Permission to launch kernels on some arrays, from its beginning to its end.
typedef struct pinflow_submission pinflow_submission;

// A recording of a device's transfers and submissions, from any thread.
typedef struct pinflow_trace pinflow_trace;

// `PINFLOW_OK`, or what went wrong. Later releases may add values.
typedef int32_t pinflow_status;

// Writes the `count` elements from `first` on, counted in C order, to `elements`. It returns 0,
// or anything else to end the job. It must not throw or `longjmp`.
typedef int (*pinflow_read_fn)(size_t first, size_t count, void *elements, void *user);

// An element type. Integers and floats convert to one another: floats round to nearest even, and
// conversion to an integer truncates and saturates, NaN giving 0. Complex numbers convert only to
// complex numbers.
typedef uint32_t pinflow_dtype;

// An array's element type and shape.
typedef struct pinflow_layout {
    // The element type.
    pinflow_dtype dtype;
    // The number of axes, from 1.
    uint32_t rank;
    // The length of each axis. The last varies fastest.
    size_t shape[PINFLOW_MAX_RANK];
} pinflow_layout;

// What a source's or a sink's function stands for, and how it is called. A range may begin and
// end anywhere, also inside a record.
typedef struct pinflow_callback_options {
    // Set it to `sizeof(pinflow_callback_options)`.
    size_t struct_size;
    // The array's type and shape.
    struct pinflow_layout layout;
    // Whether many threads may call the function at once, with ranges in any order. Otherwise a
    // job makes one call at a time, in its own order, though not always on your thread.
    bool parallel;
    // Passed on to the function.
    void *user;
    // Unless NULL, it gets `user` once the handle and every job have let go, on any thread. It
    // is not called if the handle could not be made.
    void (*release)(void *user);
} pinflow_callback_options;

// Takes the `count` elements from `first` on out of `elements`, and returns as a
// `pinflow_read_fn` does. The ranges of one job never overlap.
typedef int (*pinflow_write_fn)(size_t first, size_t count, const void *elements, void *user);

// Host memory to read: pageable or pinned, with any alignment. The last axis varies fastest, and
// a *record* is a slice along the first, such as one image of a stack.
typedef struct pinflow_view {
    // The first element.
    const void *data;
    // The element type.
    pinflow_dtype dtype;
    // The number of axes, from 1.
    uint32_t rank;
    // The length of each axis.
    size_t shape[PINFLOW_MAX_RANK];
    // The bytes between neighbours along each axis, which may be negative. Zero leaves no gap, so
    // a pitched image needs only `strides[0]`.
    ptrdiff_t strides[PINFLOW_MAX_RANK];
    // Instead of `data`, for records that were allocated one by one: the address of each.
    // The table itself is read only during the call that is given the view.
    const void *const *records;
} pinflow_view;

// Host memory to write, described as in `pinflow_view`. Gaps between elements are left untouched.
typedef struct pinflow_view_mut {
    // The first element.
    void *data;
    // The element type.
    pinflow_dtype dtype;
    // The number of axes, from 1.
    uint32_t rank;
    // The length of each axis.
    size_t shape[PINFLOW_MAX_RANK];
    // The bytes between neighbours along each axis. Zero leaves no gap.
    ptrdiff_t strides[PINFLOW_MAX_RANK];
} pinflow_view_mut;

// What the files' own headers do not say.
typedef struct pinflow_open_options {
    // Set it to `sizeof(pinflow_open_options)`.
    size_t struct_size;
    // The tensor to read of a safetensors file or set that holds several.
    const char *tensor;
    // Unless NULL, each file is headerless, and holds such an array of little-endian elements.
    const struct pinflow_layout *raw;
    // The byte at which that array starts.
    size_t raw_offset;
} pinflow_open_options;

// How a file is written.
typedef struct pinflow_create_options {
    // Set it to `sizeof(pinflow_create_options)`.
    size_t struct_size;
    // Whether the commit skips waiting for the disk. A power cut soon after can then lose both
    // the file and the one that it replaced.
    bool no_sync;
    // Unless NULL, the files that the job reads, whose spacing and origin are kept.
    const struct pinflow_source *like;
} pinflow_create_options;

// A device's budgets.
typedef struct pinflow_device_options {
    // Set it to `sizeof(pinflow_device_options)`.
    size_t struct_size;
    // The most bytes of device memory that pinflow may hold. By default, all.
    size_t memory;
    // The most bytes of pinned memory for staging. By default, 64 MiB.
    size_t staging;
    // The most threads that a transfer keeps busy. By default, the process's share of the cores.
    size_t threads;
} pinflow_device_options;

// What a device is, and what it has done.
typedef struct pinflow_device_info {
    // Set it to `sizeof(pinflow_device_info)`.
    size_t struct_size;
    // The name that opens it: "cuda:0", "opencl:1" or "host".
    char id[32];
    // The product name.
    char name[256];
    // Warnings, one a line: that pinning failed, or that memory was leaked.
    char notices[1024];
    // Whether it shares physical memory with the host.
    bool shares_memory;
    // Its `CUcontext` or `cl_context`.
    void *native_context;
    // Its memory in bytes.
    size_t memory;
    // The bytes of device memory that pinflow holds.
    size_t memory_used;
    // The bytes delivered to device memory since it was opened.
    size_t bytes_uploaded;
    // The bytes taken from device memory since it was opened.
    size_t bytes_downloaded;
} pinflow_device_info;

// What a transfer or a longer job did.
typedef struct pinflow_report {
    // Set it to `sizeof(pinflow_report)`.
    size_t struct_size;
    // How many records a pipeline or a feed has handled.
    size_t records;
    // The time from its start until this report.
    double seconds;
    // Bytes taken from host memory, before conversion.
    size_t bytes_read;
    // Bytes that crossed the link to the device.
    size_t bytes_uploaded;
    // Bytes that crossed the link from the device.
    size_t bytes_downloaded;
    // Of those two, the bytes that passed through a staging buffer, pinflow's or the driver's.
    size_t bytes_staged;
    // Records that a feed's cache served, so that they crossed no link.
    size_t cache_hits;
    // The most pinned memory that the process has held so far.
    size_t peak_pinned_bytes;
    // The most memory that the device has held so far.
    size_t peak_device_bytes;
    // How most bytes went: "staged", "direct", "in-place", "pageable" or "registered".
    char route[16];
    // What set the pace: "source", "cpu-copy", "link", "kernel" or "sink".
    char bottleneck[16];
    // Why the bytes took that route.
    char reason[256];
    // What would help against the bottleneck.
    char advice[128];
    // The size on the device of all that crossed, either way. A wire form makes it the larger.
    size_t bytes_delivered;
    // The form in which most of that went up, or if that is plain, came down: "plain", "as-stored",
    // "packed", "bitshuffle-lz4" or "gathered".
    char wire[16];
} pinflow_report;

// What a shared array must be. It gets all of this, or an error that names what is missing.
typedef struct pinflow_shared_options {
    // Set it to `sizeof(pinflow_shared_options)`.
    size_t struct_size;
    // The elements exist only once. On a card with its own memory, kernels work across the bus.
    bool zero_copy;
    // The host finds it at one address for life. It then never grows past its capacity.
    bool lasting_address;
    // The host may work at a lasting address whenever no kernel does, without a host view.
    bool coherent;
    // The CPU only overwrites and appends, which allows memory that it does not cache.
    bool host_writes_only;
    // The elements to make room for at the start.
    size_t capacity;
    // Your own memory, which outlives the array, to be its host side and its first contents.
    void *adopt;
} pinflow_shared_options;

// What a shared array is.
typedef struct pinflow_shared_info {
    // Set it to `sizeof(pinflow_shared_info)`.
    size_t struct_size;
    // Where it keeps its elements, in words.
    char placement[64];
    // Why, and what was wrong with any better place.
    char reason[512];
    // Whether the elements are known to exist only once.
    bool zero_copy;
    // Whether the host may use `address` with no host view, after `pinflow_shared_wait`.
    bool coherent;
    // The number of elements.
    size_t len;
    // How many it can hold without moving.
    size_t capacity;
    // The host address of the first element, until the array outgrows its capacity. NULL if the
    // driver may map it at a different address each time.
    void *address;
} pinflow_shared_info;

// What a use does with the elements.
typedef uint32_t pinflow_mode;

// Some elements of a shared array.
typedef struct pinflow_range {
    // The position of the first.
    size_t first;
    // How many there are.
    size_t len;
} pinflow_range;

// One array that the kernels of a submission use. Set `array` or `shared`.
typedef struct pinflow_use {
    // An array on the device.
    struct pinflow_array *array;
    // A shared array.
    struct pinflow_shared *shared;
    // The part of a shared array that the kernels keep to, or NULL for all.
    const struct pinflow_range *range;
    // What they do with it.
    pinflow_mode mode;
    // Gets the device pointer or `cl_mem` of the whole array, which is NULL if that is empty.
    void *native;
} pinflow_use;

// An input of a pipeline or a feed.
typedef struct pinflow_input {
    // Its records.
    struct pinflow_view view;
    // Its element type on the device, or zero for that of the view.
    pinflow_dtype dtype;
} pinflow_input;

// Which records a feed visits.
typedef uint32_t pinflow_order;

// How a feed's records reach the device. Where a route cannot be taken, they are staged.
typedef size_t pinflow_route;

// A place in a feed's order, to save with a checkpoint and to resume from.
typedef struct pinflow_position {
    // The epoch, from zero.
    size_t epoch;
    // How many visits of that epoch come before it, in this rank's share.
    size_t offset;
} pinflow_position;

// What a feed gives, and in which order.
typedef struct pinflow_feed_options {
    // Set it to `sizeof(pinflow_feed_options)`.
    size_t struct_size;
    // One or more inputs with the same number of records, such as images and their labels. Their
    // memory stays allocated and unchanged until the feed is destroyed.
    const struct pinflow_input *inputs;
    // How many inputs there are.
    size_t input_count;
    // The kind of order.
    pinflow_order order;
    // Whether to leave out the last batch of an epoch or a request, if it is short.
    bool drop_last;
    // The seed of `PINFLOW_SHUFFLED`.
    uint64_t seed;
    // The records of `PINFLOW_LISTED`. The list is copied.
    const size_t *indices;
    // How many indices there are.
    size_t index_count;
    // The passes through the order: by default one. `SIZE_MAX` never ends.
    size_t epochs;
    // The records in a batch: by default one.
    size_t batch_size;
    // The batches that are on their way: by default 2 to 16, by their size.
    size_t prefetch;
    // The bytes of device memory in which to keep records, so that a later visit crosses no link.
    size_t cache;
    // Which share of the order this process takes, from zero.
    size_t rank;
    // How many disjoint, equally long shares there are: by default one.
    size_t world_size;
    // The route. The feed pins its inputs only with `PINFLOW_ROUTE_REGISTERED`.
    pinflow_route route;
    // How many consecutive records `PINFLOW_SHUFFLED` keeps together, so that they are one read
    // of a slow disk: by default one.
    size_t block;
    // Where to start. What comes before is skipped without being read.
    struct pinflow_position resume;
} pinflow_feed_options;

// One input's or output's part of a chunk, on the device, with no gaps.
typedef struct pinflow_device_ptr {
    // The device pointer or `cl_mem`.
    void *native;
    // The number of elements.
    size_t len;
    // The element type.
    pinflow_dtype dtype;
} pinflow_device_ptr;

// One chunk, valid until the step returns. Later releases may add fields at the end.
typedef struct pinflow_step {
    // The `cudaStream_t` or `cl_command_queue` to launch on.
    void *stream;
    // The same queue, for a submission of other arrays that the kernels use.
    const struct pinflow_queue *queue;
    // The inputs, which the step may change. Pushed frames come first, then what is pushed with them.
    const struct pinflow_device_ptr *inputs;
    // How many inputs there are.
    size_t input_count;
    // The outputs, which the step overwrites. The results of pushed frames come first.
    const struct pinflow_device_ptr *outputs;
    // How many outputs there are.
    size_t output_count;
    // The chunk's number, from zero.
    size_t index;
    // The position of its first record.
    size_t first;
    // How many records it has. The last chunk may have fewer than the others.
    size_t records;
} pinflow_step;

// Enqueues the work for one chunk, and returns 0, or anything else to end the pipeline. It runs on
// the thread that called pinflow, once a chunk and in order. It must not throw or `longjmp`.
typedef int (*pinflow_step_fn)(const struct pinflow_step *step, void *user);

// An output of a pipeline.
typedef struct pinflow_output {
    // Where its records go.
    struct pinflow_view_mut view;
    // Its element type on the device, or zero for that of the view.
    pinflow_dtype dtype;
} pinflow_output;

// What goes with each pushed frame, or comes back for it, as the device holds it.
typedef struct pinflow_record {
    // The element type.
    pinflow_dtype dtype;
    // The number of elements.
    size_t len;
} pinflow_record;

// A pipeline. All inputs and outputs have the same number of records. An output may be exactly the
// memory of an input, to work in place. Any other overlap with an output is refused.
typedef struct pinflow_pipeline_options {
    // Set it to `sizeof(pinflow_pipeline_options)`.
    size_t struct_size;
    // The step.
    pinflow_step_fn step;
    // Passed on to the step.
    void *user;
    // What goes to the device.
    const struct pinflow_input *inputs;
    // How many inputs there are.
    size_t input_count;
    // What comes back.
    const struct pinflow_output *outputs;
    // How many outputs there are.
    size_t output_count;
    // The records in a chunk. By default one pushed frame, and otherwise some megabytes.
    size_t chunk;
    // The step's queue. By default a new one, as from `pinflow_queue_create`.
    const struct pinflow_queue *queue;
    // What `pinflow_frames_push_with` gives with each frame, such as a projection's matrix.
    const struct pinflow_record *pushed;
    // How many of those there are.
    size_t pushed_count;
    // Unless NULL, the result of each pushed frame, for `pinflow_frames_take`.
    const struct pinflow_record *result;
} pinflow_pipeline_options;

// Status: the call succeeded.
#define PINFLOW_OK 0

// Status: an argument is wrong. It is null, or has the wrong type, size or device.
#define PINFLOW_INVALID_INPUT 1

// Status: an index or a range lies past the end.
#define PINFLOW_OUT_OF_RANGE 2

// Status: the driver or the device is not there.
#define PINFLOW_UNAVAILABLE 3

// Status: the device, or this release, cannot do that.
#define PINFLOW_UNSUPPORTED 4

// Status: a budget, the device or the host has no room.
#define PINFLOW_OUT_OF_MEMORY 5

// Status: a driver call failed, and the device can still be used.
#define PINFLOW_DRIVER 6

// Status: the device cannot be used any more in this process.
#define PINFLOW_DEVICE_LOST 7

// Status: a write failed, so the elements have no value until they are overwritten.
#define PINFLOW_POISONED 8

// Status: the job was stopped before it finished.
#define PINFLOW_CANCELLED 9

// Status: your step, source or sink reported a failure.
#define PINFLOW_CALLBACK 10

// Status: a host view, an open submission, a transfer or another thread has the handle.
#define PINFLOW_BUSY 11

// Status: a fault in pinflow itself.
#define PINFLOW_INTERNAL 12

// Status: a file could not be read or written, or the system refused a thread.
#define PINFLOW_IO 13

// Element type: `uint8_t`. It also serves for `bool`, 8-bit floats and the bytes of any struct.
#define PINFLOW_U8 1

// Element type: `int8_t`.
#define PINFLOW_I8 2

// Element type: `uint16_t`.
#define PINFLOW_U16 3

// Element type: `int16_t`.
#define PINFLOW_I16 4

// Element type: `uint32_t`.
#define PINFLOW_U32 5

// Element type: `int32_t`.
#define PINFLOW_I32 6

// Element type: `uint64_t`.
#define PINFLOW_U64 7

// Element type: `int64_t`.
#define PINFLOW_I64 8

// Element type: IEEE half precision.
#define PINFLOW_F16 9

// Element type: bfloat16.
#define PINFLOW_BF16 10

// Element type: `float`.
#define PINFLOW_F32 11

// Element type: `double`.
#define PINFLOW_F64 12

// Element type: a complex number of two `float`s.
#define PINFLOW_C64 13

// Element type: a complex number of two `double`s.
#define PINFLOW_C128 14

// Mode: only reads them.
#define PINFLOW_READ 1

// Mode: changes some of them, or reads them too.
#define PINFLOW_WRITE 2

// Mode: replaces every one, so the old ones never move, and a failed write does not matter.
#define PINFLOW_OVERWRITE 3

// Order: every record, first to last.
#define PINFLOW_SEQUENTIAL 0

// Order: every record once, in another order each epoch, which depends only on `seed`.
#define PINFLOW_SHUFFLED 1

// Order: exactly `indices`, which may repeat.
#define PINFLOW_LISTED 2

// Order: those that `pinflow_feed_request` asks for while the feed runs.
#define PINFLOW_REQUESTED 3

// Route: direct from pinned memory, in place where the device shares memory, and otherwise staged.
#define PINFLOW_ROUTE_AUTOMATIC 0

// Route: through the staging ring, even from pinned memory.
#define PINFLOW_ROUTE_STAGED 1

// Route: straight from memory that is already pinned.
#define PINFLOW_ROUTE_DIRECT 2

// Route: straight from the inputs, each pinned as one range until the feed is destroyed.
#define PINFLOW_ROUTE_REGISTERED 3

// Route: into the kernel's own buffer, on a device that shares the host's memory.
#define PINFLOW_ROUTE_IN_PLACE 4

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failed call failed, in UTF-8. Never NULL, and valid until the next does.
const char *pinflow_error_message(void);

// The library's release, such as "0.1.0".
const char *pinflow_version(void);

// Makes a source whose elements come from `function`.
pinflow_status pinflow_source_from_function(pinflow_read_fn function,
                                            const struct pinflow_callback_options *options,
                                            struct pinflow_source **out);

// Makes a sink whose elements go to `function`. It needs no commit.
pinflow_status pinflow_sink_from_function(pinflow_write_fn function,
                                          const struct pinflow_callback_options *options,
                                          struct pinflow_sink **out);

// For a source, a sink or a step that fails: `return pinflow_fail("why");` puts that text into
// the job's error. It returns `PINFLOW_CALLBACK`.
pinflow_status pinflow_fail(const char *message);

// Gives a view that stands for the source in any call, for as long as the handle lives. Its type,
// rank and shape are the source's. Change none of its fields, and do not read through `data`.
pinflow_status pinflow_source_view(const struct pinflow_source *source, struct pinflow_view *view);

// Lines to show to the user, on what the files hold that is not read, or is read as a guess.
// Never NULL, usually empty, and valid as long as the handle.
const char *pinflow_source_notices(const struct pinflow_source *source);

// Destroys the handle. A feed or a pipeline that was given the source goes on with it.
void pinflow_source_destroy(struct pinflow_source *source);

// Gives a view that stands for the sink, as `pinflow_source_view` does for a source.
pinflow_status pinflow_sink_view(const struct pinflow_sink *sink, struct pinflow_view_mut *view);

// Ends the sink, once no job has it. A file takes its name now, or fails if it is incomplete.
// The handle must still be destroyed.
pinflow_status pinflow_sink_commit(struct pinflow_sink *sink);

// Destroys the handle. A file that was not committed is removed, and an earlier one stays.
void pinflow_sink_destroy(struct pinflow_sink *sink);

// Opens `count` files or folders as one array, in any format that `pinflow info` reads.
// Single images are stacked, and stacks are joined. `options` may be NULL.
pinflow_status pinflow_source_open(const char *const *paths,
                                   size_t count,
                                   const struct pinflow_open_options *options,
                                   struct pinflow_source **out);

// Starts a file in the format of its extension, such as .npy, .tif, .h5 or .zarr. It
// appears, whole, at `pinflow_sink_commit`. `options` may be NULL.
pinflow_status pinflow_sink_create(const char *name,
                                   const struct pinflow_layout *layout,
                                   const struct pinflow_create_options *options,
                                   struct pinflow_sink **out);

// The type's name, such as "float32", or "unknown". It is never freed.
const char *pinflow_dtype_name(pinflow_dtype dtype);

// Opens the device called `name`: "auto", "cuda[:N]", "opencl[:N]" or "host". NULL takes the name
// from `PINFLOW_DEVICE`, or else is "auto". `options` may be NULL.
//
// A CUDA device works in the primary context, as the CUDA runtime does, so the runtime's streams,
// events and pointers can be borrowed.
pinflow_status pinflow_device_open(const char *name,
                                   const struct pinflow_device_options *options,
                                   struct pinflow_device **out);

// Works in your `CUcontext`, which outlives the device's closing. `options` may be NULL.
pinflow_status pinflow_device_borrow_cuda(void *context,
                                          const struct pinflow_device_options *options,
                                          struct pinflow_device **out);

// Works on one `cl_device_id` of your `cl_context`, which it retains. `options` may be NULL.
pinflow_status pinflow_device_borrow_opencl(void *context,
                                            void *device_id,
                                            const struct pinflow_device_options *options,
                                            struct pinflow_device **out);

// Makes another handle to the same opening.
pinflow_status pinflow_device_clone(const struct pinflow_device *device,
                                    struct pinflow_device **out);

// Describes the device.
pinflow_status pinflow_device_get_info(const struct pinflow_device *device,
                                       struct pinflow_device_info *info);

// Frees the device and pinned memory that is kept for reuse. On CUDA this waits for the whole GPU.
pinflow_status pinflow_device_trim(const struct pinflow_device *device);

// Destroys the handle. Closing the device waits for the work that still uses its memory.
void pinflow_device_destroy(struct pinflow_device *device);

// Limits the bytes that pinflow pins in this process. The default is a quarter of its memory.
pinflow_status pinflow_set_pinned_budget(size_t bytes);

// Makes a queue. On CUDA it is ordered with the default stream, as one from `cudaStreamCreate` is.
// To avoid that, borrow a stream that was made with `cudaStreamNonBlocking`.
pinflow_status pinflow_queue_create(const struct pinflow_device *device,
                                    struct pinflow_queue **out);

// Wraps your `cudaStream_t` (NULL is the default stream) or in-order `cl_command_queue`, which
// outlives the result, and the submissions and pipelines that use it.
pinflow_status pinflow_queue_borrow(const struct pinflow_device *device,
                                    void *native,
                                    struct pinflow_queue **out);

// The `cudaStream_t` or `cl_command_queue` to launch on. NULL for NULL.
void *pinflow_queue_native(const struct pinflow_queue *queue);

// Waits until all work in the queue is done.
pinflow_status pinflow_queue_wait(const struct pinflow_queue *queue);

// Makes an event behind all work that is in the queue now.
pinflow_status pinflow_queue_record(const struct pinflow_queue *queue, struct pinflow_event **out);

// Holds back later work in the queue until `event` is done. The event may be destroyed at once.
pinflow_status pinflow_queue_wait_for(const struct pinflow_queue *queue,
                                      const struct pinflow_event *event);

// Destroys the handle without waiting. Queued work still runs.
void pinflow_queue_destroy(struct pinflow_queue *queue);

// Wraps your `cl_event`, or your recorded `cudaEvent_t`. It outlives the result, and is not
// recorded again meanwhile.
pinflow_status pinflow_event_borrow(const struct pinflow_device *device,
                                    void *native,
                                    struct pinflow_event **out);

// The `cudaEvent_t` or `cl_event`, valid while `event` is. NULL for NULL, and if the driver had no
// event to give, in which case `pinflow_queue_record` has waited for the work.
void *pinflow_event_native(const struct pinflow_event *event);

// Waits until the event is done.
pinflow_status pinflow_event_wait(const struct pinflow_event *event);

// Destroys the handle without waiting.
void pinflow_event_destroy(struct pinflow_event *event);

// Makes an array of `len` elements of unspecified value, to be overwritten.
pinflow_status pinflow_array_create(const struct pinflow_device *device,
                                    pinflow_dtype dtype,
                                    size_t len,
                                    struct pinflow_array **out);

// Wraps your CUDA device pointer or `cl_mem`, which outlives the result.
//
// On CUDA its first use waits for the work that a `cudaMemcpy` would wait for now: that of the
// default stream and of every blocking stream. To wait for a non-blocking stream or an OpenCL
// queue, make the first use a submission that writes the array on that queue.
pinflow_status pinflow_array_borrow(const struct pinflow_device *device,
                                    void *native,
                                    pinflow_dtype dtype,
                                    size_t len,
                                    struct pinflow_array **out);

// Replaces the contents by those of `from`, which has as many elements, converting them to the
// array's type. That memory is free to change when the call returns. `report` may be NULL.
pinflow_status pinflow_array_upload(struct pinflow_array *array,
                                    const struct pinflow_view *from,
                                    struct pinflow_report *report);

// Like `pinflow_array_upload`, to a part of the array that starts at element `first`.
//
// Unless `pitch` is zero, the rows of `from` (its last axis) start that many elements apart in
// the array, and the gaps are left untouched.
pinflow_status pinflow_array_upload_at(struct pinflow_array *array,
                                       size_t first,
                                       size_t pitch,
                                       const struct pinflow_view *from,
                                       struct pinflow_report *report);

// Copies the contents, once their last write is done, to `to`, which has as many elements,
// converting them to its type. They are there when the call returns. `report` may be NULL.
pinflow_status pinflow_array_download(const struct pinflow_array *array,
                                      const struct pinflow_view_mut *to,
                                      struct pinflow_report *report);

// Like `pinflow_array_download`, from a part of the array as in `pinflow_array_upload_at`.
pinflow_status pinflow_array_download_at(const struct pinflow_array *array,
                                         size_t first,
                                         size_t pitch,
                                         const struct pinflow_view_mut *to,
                                         struct pinflow_report *report);

// Replaces the contents by those of `from`, which has the same type and length. The copy runs on
// the device, in `queue`, and the call does not wait for it.
pinflow_status pinflow_array_copy_from(struct pinflow_array *array,
                                       const struct pinflow_queue *queue,
                                       const struct pinflow_array *from);

// Waits for every transfer and kernel that uses the array. Only timing needs it.
pinflow_status pinflow_array_wait(const struct pinflow_array *array);

// Destroys the handle, even while work on the array is queued. For a borrowed array it waits for
// that work, so the memory may be freed next.
void pinflow_array_destroy(struct pinflow_array *array);

// Packs `from` without loss into pinned memory, for data that is sent again and again: fewer bytes
// then cross the link. The source keeps nothing of `from`. Where pinning fails it is in ordinary
// memory, and the device has a notice. `bytes` gets its size as packed, unless it is NULL.
pinflow_status pinflow_source_pack(const struct pinflow_device *device,
                                   const struct pinflow_view *from,
                                   size_t *bytes,
                                   struct pinflow_source **out);

// Makes `len` zeros in page-locked memory, aligned to 64 bytes or more. It counts against the
// pinned budget. `pinflow_pinned_wait` gives its address.
pinflow_status pinflow_pinned_create(const struct pinflow_device *device,
                                     pinflow_dtype dtype,
                                     size_t len,
                                     struct pinflow_pinned **out);

// Starts to replace the array's contents by those of `from`, and returns at once. The array can
// be used right away. The memory of `from` is the transfer's until `pinflow_pinned_wait`.
pinflow_status pinflow_array_start_upload(struct pinflow_array *array, struct pinflow_pinned *from);

// Starts to copy the array's contents to `to` after their last write, and returns at once. The
// memory of `to` is the transfer's until `pinflow_pinned_wait`.
pinflow_status pinflow_array_start_download(const struct pinflow_array *array,
                                            struct pinflow_pinned *to);

// Tells whether `pinflow_pinned_wait` would return at once.
pinflow_status pinflow_pinned_is_done(const struct pinflow_pinned *pinned, bool *done);

// Waits for the buffer's transfer, if it has one, and gives its address, which never changes.
// The memory is yours until the next transfer starts. A transfer's failure is returned once.
pinflow_status pinflow_pinned_wait(struct pinflow_pinned *pinned, void **data);

// Destroys the handle without waiting. A transfer goes on, and the memory is reused after it.
void pinflow_pinned_destroy(struct pinflow_pinned *pinned);

// Page-locks `bytes` of your writable memory where they are, as far as the pinned budget and the
// driver allow; OpenCL cannot. It pays for memory that crosses the link many times.
pinflow_status pinflow_registered_create(const struct pinflow_device *device,
                                         void *data,
                                         size_t bytes,
                                         struct pinflow_registered **out);

// Whether all of the memory is really page-locked. Transfers give the same results either way.
bool pinflow_registered_is_pinned(const struct pinflow_registered *registered);

// Unregisters the memory, which on CUDA waits for the whole GPU. Call it after the feeds and
// pipelines that use the memory have ended, and before you free the memory.
void pinflow_registered_destroy(struct pinflow_registered *registered);

// Makes a shared array of `len` zeroed elements of `element_size` bytes, aligned to 64 bytes or
// more, in the place that suits the device best. `options` may be NULL.
pinflow_status pinflow_shared_create(const struct pinflow_device *device,
                                     size_t element_size,
                                     size_t len,
                                     const struct pinflow_shared_options *options,
                                     struct pinflow_shared **out);

// Describes the shared array, even while it has a host view.
pinflow_status pinflow_shared_get_info(const struct pinflow_shared *shared,
                                       struct pinflow_shared_info *info);

// Gives the CPU `range`, or with NULL all elements, once the kernels and moves that it conflicts
// with are done. `data` gets the address of the range's first element, valid while the view lives.
pinflow_status pinflow_shared_host(struct pinflow_shared *shared,
                                   pinflow_mode mode,
                                   const struct pinflow_range *range,
                                   void **data,
                                   struct pinflow_host_view **out);

// Ends the CPU's access.
void pinflow_host_view_destroy(struct pinflow_host_view *view);

// Appends a copy of `len` elements. The room at least doubles if the array has to move.
pinflow_status pinflow_shared_extend(struct pinflow_shared *shared, const void *values, size_t len);

// Makes it `len` elements long. New ones are zeroed.
pinflow_status pinflow_shared_resize(struct pinflow_shared *shared, size_t len);

// Makes room for `capacity` elements in all.
pinflow_status pinflow_shared_reserve(struct pinflow_shared *shared, size_t capacity);

// Starts what reading `range` (NULL for all) on the host will need, behind the kernels that write
// it, and returns.
pinflow_status pinflow_shared_prefetch_to_host(struct pinflow_shared *shared,
                                               const struct pinflow_range *range);

// Starts what reading `range` (NULL for all) on the device will need, and returns.
pinflow_status pinflow_shared_prefetch_to_device(struct pinflow_shared *shared,
                                                 const struct pinflow_range *range);

// Waits for every kernel and transfer that uses the array.
pinflow_status pinflow_shared_wait(const struct pinflow_shared *shared);

// Destroys the handle, and waits for any kernel that works in the host's memory. A host view or an
// open submission keeps the array until it ends.
void pinflow_shared_destroy(struct pinflow_shared *shared);

// Orders `queue` behind the earlier uses of `count` arrays, and fills in each use's `native`.
//
// Launch your kernels on that queue, and then end the submission. The pointers are for those
// launches only. Until the end, a call that conflicts with a use fails with `PINFLOW_BUSY`.
//
// On "host" it waits for the earlier uses, and you work on the memory itself until the end.
pinflow_status pinflow_submission_begin(const struct pinflow_queue *queue,
                                        struct pinflow_use *uses,
                                        size_t count,
                                        struct pinflow_submission **out);

// Makes the arrays' later uses follow what you have launched, and destroys the handle, whatever
// the result. It does not wait.
//
// Pass false for `launched` if a launch failed. What it was to write is then `PINFLOW_POISONED`
// until it is overwritten, so that nobody takes it for a result.
pinflow_status pinflow_submission_end(struct pinflow_submission *submission, bool launched);

// Checks the order, takes the cache's memory, and sets the first batches on their way.
pinflow_status pinflow_feed_start(const struct pinflow_device *device,
                                  const struct pinflow_feed_options *options,
                                  struct pinflow_feed **out);

// Gives the next batch, as a new array for each of the feed's `count` inputs. They are yours to
// keep, change, or destroy right after a launch.
//
// `records` gets the batch's true length. When none is left it is zero, and the arrays are NULL.
// `indices`, unless NULL, gets the list of its records, valid until the next call. A batch that fails
// ends the feed, and every later call gives the same error.
pinflow_status pinflow_feed_next(struct pinflow_feed *feed,
                                 struct pinflow_array **arrays,
                                 size_t count,
                                 size_t *records,
                                 const size_t **indices);

// Asks a feed of `PINFLOW_REQUESTED` for these records next, and sets them on their way. A bad
// index refuses the whole request.
pinflow_status pinflow_feed_request(struct pinflow_feed *feed, const size_t *indices, size_t count);

// Tells where the next batch starts, or after an error the one that failed.
pinflow_status pinflow_feed_position(const struct pinflow_feed *feed,
                                     struct pinflow_position *position);

// Tells what the feed has done so far. The bytes include those of batches on their way.
pinflow_status pinflow_feed_report(const struct pinflow_feed *feed, struct pinflow_report *report);

// Cancels what is on its way, and returns once the inputs' memory is unpinned and no longer read.
void pinflow_feed_destroy(struct pinflow_feed *feed);

// Runs the step on every chunk, with uploads, kernels and downloads overlapped, in bounded
// memory. It returns when the outputs are complete. `report` may be NULL.
pinflow_status pinflow_pipeline_run(const struct pinflow_device *device,
                                    const struct pinflow_pipeline_options *options,
                                    struct pinflow_report *report);

// Starts a pipeline whose first input is pushed: frames of `len` elements, which are `dtype` on
// the device. The pipeline uses the memory of any other inputs and outputs until it is finished
// or destroyed.
pinflow_status pinflow_pipeline_start(const struct pinflow_device *device,
                                      const struct pinflow_pipeline_options *options,
                                      pinflow_dtype dtype,
                                      size_t len,
                                      struct pinflow_frames **out);

// Sends one frame, converting it on the way, and runs the step if that fills a chunk. The frame's
// memory is free to change when the call returns.
//
// A frame of the wrong size is refused, and the pipeline goes on. A failed step ends it.
pinflow_status pinflow_frames_push(struct pinflow_frames *frames, const struct pinflow_view *frame);

// Like `pinflow_frames_push`, with one view for each of the options' `pushed`. If one of them is
// refused, all are.
pinflow_status pinflow_frames_push_with(struct pinflow_frames *frames,
                                        const struct pinflow_view *frame,
                                        const struct pinflow_view *others,
                                        size_t count);

// Copies the oldest result that is not yet taken to `to`, converting it, and sets `taken`.
//
// With `wait`, it runs the step if that frame's chunk is not full, and waits for the step's work.
// `taken` is then false only if every result has been taken. Without, it is also false while the
// result is not ready. Results stay in device memory until they are taken.
pinflow_status pinflow_frames_take(struct pinflow_frames *frames,
                                   const struct pinflow_view_mut *to,
                                   bool wait,
                                   bool *taken);

// Runs the step on the frames that are left, and waits for its work and the outputs. It fails
// if a result was not taken. The handle must still be destroyed. `report` may be NULL.
pinflow_status pinflow_frames_finish(struct pinflow_frames *frames, struct pinflow_report *report);

// Cancels what is not yet done, and returns once your memory is no longer used.
void pinflow_frames_destroy(struct pinflow_frames *frames);

// Starts to record. A device has one trace at a time.
pinflow_status pinflow_trace_start(const struct pinflow_device *device, struct pinflow_trace **out);

// Ends the recording, and writes it to `path` as JSON that ui.perfetto.dev opens.
// If the file cannot be made, the recording goes on. The handle must still be destroyed.
pinflow_status pinflow_trace_write(const struct pinflow_trace *trace, const char *path);

// Destroys the handle, and discards a recording that has not been written.
void pinflow_trace_destroy(struct pinflow_trace *trace);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINFLOW_H */
