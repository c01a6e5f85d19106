// Projections arrive one call at a time, as doubles in one buffer that is then reused. They go to
// the program's own OpenCL context as floats, and its kernel adds them to its own volume.
#include <pinflow.h>

#include "own_opencl.h"

enum { WIDTH = 320, HEIGHT = 240, PIXELS = WIDTH * HEIGHT, VIEWS = 50 };

static const char *const source =
    "kernel void backproject(global const float *views, uint first, uint count,"
    "                        global float *volume) {"
    "    size_t i = get_global_id(0), pixels = get_global_size(0);"
    "    for (uint view = 0; view < count; ++view)"
    "        volume[i] += (first + view) * views[view * pixels + i];"
    "}";

struct job {
    cl_kernel kernel;
    cl_mem volume;
};

static void check(pinflow_status status) {
    if (status == PINFLOW_OK) return;
    fprintf(stderr, "%s\n", pinflow_error_message());
    exit(1);
}

// Called once a chunk. It only enqueues: the next views are uploaded while the kernel runs.
static int backproject(const pinflow_step *step, void *user) {
    const struct job *job = user;
    const cl_mem views = step->inputs[0].native;
    const cl_uint first = (cl_uint)step->first, count = (cl_uint)step->records;
    const size_t pixels = PIXELS;
    cl_int status = clSetKernelArg(job->kernel, 0, sizeof(cl_mem), &views);
    if (!status) status = clSetKernelArg(job->kernel, 1, sizeof first, &first);
    if (!status) status = clSetKernelArg(job->kernel, 2, sizeof count, &count);
    if (!status) status = clSetKernelArg(job->kernel, 3, sizeof(cl_mem), &job->volume);
    if (status) return status;
    return clEnqueueNDRangeKernel(step->stream, job->kernel, 1, NULL, &pixels, NULL, 0, NULL, NULL);
}

static double measure(size_t view, size_t pixel) { return (double)((view * 7 + pixel) % 100); }

int main(void) {
    static double projection[PIXELS];
    static float volume[PIXELS];
    const struct own_opencl own = own_opencl_open(source, "backproject");
    struct job job = {own.kernel, NULL};
    cl_int status;
    job.volume = clCreateBuffer(own.context, CL_MEM_COPY_HOST_PTR, sizeof volume, volume, &status);
    cl_check(status);

    pinflow_device *gpu;
    pinflow_queue *queue;
    pinflow_frames *frames;
    check(pinflow_device_borrow_opencl(own.context, own.device, NULL, &gpu));
    check(pinflow_queue_borrow(gpu, own.queue, &queue));
    const pinflow_pipeline_options options = {.struct_size = sizeof options,
                                              .step = backproject,
                                              .user = &job,
                                              .chunk = 8,
                                              .queue = queue};
    check(pinflow_pipeline_start(gpu, &options, PINFLOW_F32, PIXELS, &frames));

    const pinflow_view frame = {
        .data = projection, .dtype = PINFLOW_F64, .rank = 2, .shape = {HEIGHT, WIDTH}};
    for (size_t view = 0; view < VIEWS; ++view) {
        for (size_t i = 0; i < PIXELS; ++i) projection[i] = measure(view, i);
        check(pinflow_frames_push(frames, &frame));
    }
    pinflow_report report = {.struct_size = sizeof report};
    check(pinflow_frames_finish(frames, &report));
    pinflow_frames_destroy(frames);
    pinflow_queue_destroy(queue);
    pinflow_device_destroy(gpu);

    cl_check(clEnqueueReadBuffer(own.queue, job.volume, CL_TRUE, 0, sizeof volume, volume, 0, NULL,
                                 NULL));
    cl_check(clReleaseMemObject(job.volume));
    own_opencl_close(&own);
    for (size_t i = 0; i < PIXELS; ++i) {
        double expected = 0;
        for (size_t view = 0; view < VIEWS; ++view) expected += (double)view * measure(view, i);
        if (volume[i] != (float)expected) {
            fprintf(stderr, "voxel %zu is %g, not %g\n", i, (double)volume[i], expected);
            return 1;
        }
    }
    printf("%zu views, %s, in %zu bytes of device memory: correct\n", report.records, report.route,
           report.peak_device_bytes);
    return 0;
}
