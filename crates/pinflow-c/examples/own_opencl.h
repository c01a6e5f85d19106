// What an OpenCL program has before it meets pinflow: a context, a queue and a kernel. C and C++.
#ifndef OWN_OPENCL_H
#define OWN_OPENCL_H

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>

struct own_opencl {
    cl_device_id device;
    cl_context context;
    cl_command_queue queue;
    cl_kernel kernel;
};

static inline void cl_check(cl_int status) {
    if (status == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL error %d\n", status);
    exit(1);
}

// The first GPU, or else the first device of any kind.
static inline cl_device_id own_opencl_device(void) {
    const cl_device_type kinds[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL};
    cl_platform_id platforms[16];
    cl_device_id device = NULL;
    cl_uint count = 0;
    cl_check(clGetPlatformIDs(16, platforms, &count));
    for (size_t kind = 0; kind < 2; ++kind) {
        for (cl_uint i = 0; i < count && i < 16; ++i) {
            if (clGetDeviceIDs(platforms[i], kinds[kind], 1, &device, NULL) == 0) return device;
        }
    }
    cl_check(CL_DEVICE_NOT_FOUND);
    return NULL;
}

// Builds the kernel `name` of `source`, unless that is NULL.
static inline struct own_opencl own_opencl_open(const char *source, const char *name) {
    struct own_opencl own = {own_opencl_device(), NULL, NULL, NULL};
    cl_int status = CL_SUCCESS;
    own.context = clCreateContext(NULL, 1, &own.device, NULL, NULL, &status);
    cl_check(status);
    own.queue = clCreateCommandQueue(own.context, own.device, 0, &status);
    cl_check(status);
    if (source == NULL) return own;
    cl_program program = clCreateProgramWithSource(own.context, 1, &source, NULL, &status);
    cl_check(status);
    cl_check(clBuildProgram(program, 1, &own.device, "", NULL, NULL));
    own.kernel = clCreateKernel(program, name, &status);
    cl_check(status);
    cl_check(clReleaseProgram(program));
    return own;
}

static inline void own_opencl_close(const struct own_opencl *own) {
    cl_check(clFinish(own->queue));
    if (own->kernel != NULL) cl_check(clReleaseKernel(own->kernel));
    cl_check(clReleaseCommandQueue(own->queue));
    cl_check(clReleaseContext(own->context));
}

#endif
