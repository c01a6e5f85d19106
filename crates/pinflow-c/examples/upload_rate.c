// Times uploads from malloc'ed memory as `pinflow bench` does: upload_rate [MiB]
#define _POSIX_C_SOURCE 199309L
#include <pinflow.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WARM_UP = 3, RUNS = 9 };

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(pinflow_status status) {
    if (status != PINFLOW_OK) fail(pinflow_error_message());
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    char *rest = NULL;
    const long mebibytes = argc > 1 ? strtol(argv[1], &rest, 10) : 16;
    if (argc > 2 || mebibytes < 1 || mebibytes > 1 << 20 || (rest && *rest)) {
        fail("usage: upload_rate [MiB]");
    }
    const size_t bytes = (size_t)mebibytes << 20, len = bytes / sizeof(uint32_t);
    uint32_t *values = malloc(bytes);
    if (!values) fail("out of memory");
    for (size_t i = 0; i < len; ++i) values[i] = (uint32_t)i;

    pinflow_device *gpu;
    pinflow_array *array;
    check(pinflow_device_open(NULL, NULL, &gpu));
    check(pinflow_array_create(gpu, PINFLOW_U32, len, &array));

    const pinflow_view from = {.data = values, .dtype = PINFLOW_U32, .rank = 1, .shape = {len}};
    double seconds[WARM_UP + RUNS];
    for (size_t run = 0; run < WARM_UP + RUNS; ++run) {
        const double start = now();
        check(pinflow_array_upload(array, &from, NULL));
        check(pinflow_array_wait(array));
        seconds[run] = now() - start;
    }
    qsort(seconds + WARM_UP, RUNS, sizeof(double), ascending);

    const pinflow_view_mut to = {.data = values, .dtype = PINFLOW_U32, .rank = 1, .shape = {len}};
    memset(values, 0, bytes);
    check(pinflow_array_download(array, &to, NULL));
    for (size_t i = 0; i < len; ++i) {
        if (values[i] != (uint32_t)i) fail("the round trip changed the values");
    }

    pinflow_device_info info = {.struct_size = sizeof info};
    check(pinflow_device_get_info(gpu, &info));
    printf("%s: %ld MiB up at %.1f GB/s, the median of %d runs\n", info.name, mebibytes,
           (double)bytes / 1e9 / seconds[WARM_UP + RUNS / 2], RUNS);
    pinflow_array_destroy(array);
    pinflow_device_destroy(gpu);
    free(values);
    return 0;
}
