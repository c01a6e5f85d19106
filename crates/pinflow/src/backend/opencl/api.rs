//! The part of `cl.h` and `cl_ext.h` that pinflow uses. The required functions are all in OpenCL
//! 1.2.
//!
//! Handles are declared as integers, which 64-bit calling conventions pass as they do pointers.

use std::ffi::{c_char, c_void};

use crate::backend::table::{constants, functions, types};

types! {
    cl_int = i32;
    cl_uint = u32;
    cl_bool = u32;
    cl_bitfield = u64;
    cl_context_properties = isize;
    cl_platform_id = usize;
    cl_device_id = usize;
    cl_context = usize;
    cl_command_queue = usize;
    cl_mem = usize;
    cl_event = usize;
    cl_program = usize;
    cl_kernel = usize;
    cl_image_format = [cl_uint; 2];
    cl_image_desc = super::images::ImageDescriptor;
    ContextCallback = Option<unsafe extern "system" fn(*const c_char, *const c_void, usize, *mut c_void)>;
    MemoryCallback = Option<unsafe extern "system" fn(cl_mem, *mut c_void)>;
    BuildCallback = Option<unsafe extern "system" fn(cl_program, *mut c_void)>;
}

constants! {
    STATUSES;
    cl_int {
        CL_SUCCESS = 0,
        CL_DEVICE_NOT_FOUND = -1,
        CL_DEVICE_NOT_AVAILABLE = -2,
        CL_COMPILER_NOT_AVAILABLE = -3,
        CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
        CL_OUT_OF_RESOURCES = -5,
        CL_OUT_OF_HOST_MEMORY = -6,
        CL_PROFILING_INFO_NOT_AVAILABLE = -7,
        CL_MEM_COPY_OVERLAP = -8,
        CL_BUILD_PROGRAM_FAILURE = -11,
        CL_MAP_FAILURE = -12,
        CL_MISALIGNED_SUB_BUFFER_OFFSET = -13,
        CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST = -14,
        CL_INVALID_VALUE = -30,
        CL_INVALID_PLATFORM = -32,
        CL_INVALID_DEVICE = -33,
        CL_INVALID_CONTEXT = -34,
        CL_INVALID_QUEUE_PROPERTIES = -35,
        CL_INVALID_COMMAND_QUEUE = -36,
        CL_INVALID_HOST_PTR = -37,
        CL_INVALID_MEM_OBJECT = -38,
        CL_INVALID_BUILD_OPTIONS = -43,
        CL_INVALID_PROGRAM_EXECUTABLE = -45,
        CL_INVALID_KERNEL_NAME = -46,
        CL_INVALID_ARG_VALUE = -50,
        CL_INVALID_ARG_SIZE = -51,
        CL_INVALID_KERNEL_ARGS = -52,
        CL_INVALID_WORK_GROUP_SIZE = -54,
        CL_INVALID_WORK_ITEM_SIZE = -55,
        CL_INVALID_EVENT_WAIT_LIST = -57,
        CL_INVALID_EVENT = -58,
        CL_INVALID_OPERATION = -59,
        CL_INVALID_BUFFER_SIZE = -61,
        CL_INVALID_GLOBAL_WORK_SIZE = -63,
        CL_PLATFORM_NOT_FOUND_KHR = -1001,
    }
}

constants! {
    #[cfg(test)]
    CONSTANTS;
    cl_int {
        CL_COMPLETE = 0,
    }
    cl_context_properties {
        CL_CONTEXT_PLATFORM = 0x1084,
    }
    cl_uint {
        CL_PLATFORM_NAME = 0x0902,
        CL_DEVICE_TYPE = 0x1000,
        CL_DEVICE_VENDOR_ID = 0x1001,
        CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
        CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
        CL_DEVICE_IMAGE2D_MAX_WIDTH = 0x1011,
        CL_DEVICE_IMAGE2D_MAX_HEIGHT = 0x1012,
        CL_DEVICE_IMAGE_MAX_ARRAY_SIZE = 0x1041,
        CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F,
        CL_DEVICE_AVAILABLE = 0x1027,
        CL_DEVICE_NAME = 0x102B,
        CL_DRIVER_VERSION = 0x102D,
        CL_DEVICE_VERSION = 0x102F,
        CL_DEVICE_EXTENSIONS = 0x1030,
        CL_DEVICE_PLATFORM = 0x1031,
        CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035,
        CL_DEVICE_PARENT_DEVICE = 0x1042,
        CL_DEVICE_SVM_CAPABILITIES = 0x1053,
        CL_DEVICE_PCI_BUS_INFO_KHR = 0x410F,
        CL_CONTEXT_DEVICES = 0x1081,
        CL_QUEUE_CONTEXT = 0x1090,
        CL_QUEUE_DEVICE = 0x1091,
        CL_QUEUE_PROPERTIES = 0x1093,
        CL_MEM_OBJECT_BUFFER = 0x10F0,
        CL_MEM_OBJECT_IMAGE2D_ARRAY = 0x10F3,
        CL_R = 0x10B0,
        CL_FLOAT = 0x10DE,
        CL_MEM_TYPE = 0x1100,
        CL_MEM_SIZE = 0x1102,
        CL_MEM_CONTEXT = 0x1106,
        CL_PROGRAM_BUILD_LOG = 0x1183,
        CL_KERNEL_NUM_ARGS = 0x1191,
        CL_KERNEL_ARG_ADDRESS_QUALIFIER = 0x1196,
        CL_KERNEL_ARG_ADDRESS_GLOBAL = 0x119B,
        CL_KERNEL_ARG_ADDRESS_CONSTANT = 0x119D,
        CL_KERNEL_ARG_ADDRESS_PRIVATE = 0x119E,
        CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
        CL_KERNEL_COMPILE_WORK_GROUP_SIZE = 0x11B1,
        CL_EVENT_COMMAND_QUEUE = 0x11D0,
        CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
        CL_EVENT_CONTEXT = 0x11D4,
        CL_PROFILING_COMMAND_END = 0x1283,
    }
    cl_bitfield {
        CL_DEVICE_TYPE_CPU = 1 << 1,
        CL_DEVICE_TYPE_GPU = 1 << 2,
        CL_DEVICE_TYPE_ALL = 0xFFFF_FFFF,
        CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1 << 0,
        CL_QUEUE_PROFILING_ENABLE = 1 << 1,
        CL_MEM_READ_WRITE = 1 << 0,
        CL_MEM_READ_ONLY = 1 << 2,
        CL_MEM_USE_HOST_PTR = 1 << 3,
        CL_MEM_ALLOC_HOST_PTR = 1 << 4,
        CL_MEM_SVM_FINE_GRAIN_BUFFER = 1 << 10,
        CL_DEVICE_SVM_COARSE_GRAIN_BUFFER = 1 << 0,
        CL_DEVICE_SVM_FINE_GRAIN_BUFFER = 1 << 1,
        CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED = 1 << 1,
        CL_MAP_READ = 1 << 0,
        CL_MAP_WRITE = 1 << 1,
        CL_MAP_WRITE_INVALIDATE_REGION = 1 << 2,
    }
}

/// From NVIDIA's `cl_nv_create_buffer`, which Khronos' headers do not have.
pub(super) const CL_MEM_LOCATION_HOST_NV: cl_bitfield = 1;
pub(super) type CreateBufferNv = unsafe extern "system" fn(
    context: cl_context,
    flags: cl_bitfield,
    nv_flags: cl_bitfield,
    bytes: usize,
    host: *mut c_void,
    status: *mut cl_int,
) -> cl_mem;

functions! {
    /// The functions of the loader, which passes each call on to the handle's own driver.
    struct Loader: extern "system", holding super::turns::take;
    required {
        fn clGetPlatformIDs(
            len: cl_uint, platforms: *mut cl_platform_id, count: *mut cl_uint,
        ) -> cl_int;
        fn clGetDeviceIDs(
            platform: cl_platform_id, kinds: cl_bitfield,
            len: cl_uint, devices: *mut cl_device_id, count: *mut cl_uint,
        ) -> cl_int;
        fn clGetExtensionFunctionAddressForPlatform(
            platform: cl_platform_id, name: *const c_char,
        ) -> *mut c_void;

        fn clGetPlatformInfo(
            of: cl_platform_id, which: cl_uint, len: usize, to: *mut c_void, size: *mut usize,
        ) -> cl_int;
        fn clGetDeviceInfo(
            of: cl_device_id, which: cl_uint, len: usize, to: *mut c_void, size: *mut usize,
        ) -> cl_int;
        fn clGetContextInfo(
            of: cl_context, which: cl_uint, len: usize, to: *mut c_void, size: *mut usize,
        ) -> cl_int;
        fn clGetCommandQueueInfo(
            of: cl_command_queue, which: cl_uint, len: usize, to: *mut c_void, size: *mut usize,
        ) -> cl_int;
        fn clGetMemObjectInfo(
            of: cl_mem, which: cl_uint, len: usize, to: *mut c_void, size: *mut usize,
        ) -> cl_int;
        fn clGetEventInfo(
            of: cl_event, which: cl_uint, len: usize, to: *mut c_void, size: *mut usize,
        ) -> cl_int;
        fn clGetEventProfilingInfo(
            of: cl_event, which: cl_uint, len: usize, to: *mut c_void, size: *mut usize,
        ) -> cl_int;
        fn clGetKernelInfo(
            of: cl_kernel, which: cl_uint, len: usize, to: *mut c_void, size: *mut usize,
        ) -> cl_int;
        fn clGetKernelArgInfo(
            of: cl_kernel, index: cl_uint, which: cl_uint, len: usize, to: *mut c_void,
            size: *mut usize,
        ) -> cl_int;
        fn clGetKernelWorkGroupInfo(
            of: cl_kernel, device: cl_device_id, which: cl_uint, len: usize, to: *mut c_void,
            size: *mut usize,
        ) -> cl_int;
        fn clGetProgramBuildInfo(
            of: cl_program, device: cl_device_id, which: cl_uint, len: usize, to: *mut c_void,
            size: *mut usize,
        ) -> cl_int;

        fn clCreateContext(
            properties: *const cl_context_properties, count: cl_uint, devices: *const cl_device_id,
            callback: ContextCallback, data: *mut c_void, status: *mut cl_int,
        ) -> cl_context;
        fn clRetainContext(context: cl_context) -> cl_int;
        fn clReleaseContext(context: cl_context) -> cl_int;
        fn clCreateCommandQueue(
            context: cl_context, device: cl_device_id, properties: cl_bitfield, status: *mut cl_int,
        ) -> cl_command_queue;
        fn clReleaseCommandQueue(queue: cl_command_queue) -> cl_int;
        fn clFlush(queue: cl_command_queue) -> cl_int;
        fn clFinish(queue: cl_command_queue) -> cl_int;
        fn clWaitForEvents(count: cl_uint, events: *const cl_event) -> cl_int;
        fn clReleaseEvent(event: cl_event) -> cl_int;
        fn clEnqueueMarkerWithWaitList(
            queue: cl_command_queue, waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;
        fn clEnqueueBarrierWithWaitList(
            queue: cl_command_queue, waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;

        fn clCreateBuffer(
            context: cl_context, flags: cl_bitfield, bytes: usize, host: *mut c_void,
            status: *mut cl_int,
        ) -> cl_mem;
        fn clReleaseMemObject(memory: cl_mem) -> cl_int;
        fn clSetMemObjectDestructorCallback(
            memory: cl_mem, callback: MemoryCallback, data: *mut c_void,
        ) -> cl_int;
        fn clEnqueueMigrateMemObjects(
            queue: cl_command_queue, count: cl_uint, memories: *const cl_mem, flags: cl_bitfield,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;
        fn clEnqueueWriteBuffer(
            queue: cl_command_queue, to: cl_mem, blocking: cl_bool, offset: usize, bytes: usize,
            from: *const c_void,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;
        fn clEnqueueReadBuffer(
            queue: cl_command_queue, from: cl_mem, blocking: cl_bool, offset: usize, bytes: usize,
            to: *mut c_void,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;
        fn clEnqueueCopyBuffer(
            queue: cl_command_queue, from: cl_mem, to: cl_mem, from_offset: usize, to_offset: usize,
            bytes: usize,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;
        fn clEnqueueCopyBufferRect(
            queue: cl_command_queue, from: cl_mem, to: cl_mem,
            from_origin: *const usize, to_origin: *const usize, region: *const usize,
            from_pitch: usize, from_slice_pitch: usize, to_pitch: usize, to_slice_pitch: usize,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;
        fn clEnqueueFillBuffer(
            queue: cl_command_queue, to: cl_mem, pattern: *const c_void, pattern_bytes: usize,
            offset: usize, bytes: usize,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;
        fn clEnqueueMapBuffer(
            queue: cl_command_queue, memory: cl_mem, blocking: cl_bool, flags: cl_bitfield,
            offset: usize, bytes: usize,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event, status: *mut cl_int,
        ) -> *mut c_void;
        fn clEnqueueUnmapMemObject(
            queue: cl_command_queue, memory: cl_mem, host: *mut c_void,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;

        fn clGetSupportedImageFormats(
            context: cl_context, flags: cl_bitfield, kind: cl_uint,
            len: cl_uint, formats: *mut cl_image_format, count: *mut cl_uint,
        ) -> cl_int;
        fn clCreateImage(
            context: cl_context, flags: cl_bitfield, format: *const cl_image_format,
            shape: *const cl_image_desc, host: *mut c_void, status: *mut cl_int,
        ) -> cl_mem;
        fn clEnqueueCopyBufferToImage(
            queue: cl_command_queue, from: cl_mem, to: cl_mem, offset: usize,
            origin: *const usize, region: *const usize,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;

        fn clCreateProgramWithSource(
            context: cl_context, count: cl_uint, texts: *mut *const c_char, lengths: *const usize,
            status: *mut cl_int,
        ) -> cl_program;
        fn clBuildProgram(
            program: cl_program, count: cl_uint, devices: *const cl_device_id,
            options: *const c_char,
            callback: BuildCallback, data: *mut c_void,
        ) -> cl_int;
        fn clReleaseProgram(program: cl_program) -> cl_int;
        fn clCreateKernel(
            program: cl_program, name: *const c_char, status: *mut cl_int,
        ) -> cl_kernel;
        fn clReleaseKernel(kernel: cl_kernel) -> cl_int;
        fn clSetKernelArg(
            kernel: cl_kernel, index: cl_uint, bytes: usize, value: *const c_void,
        ) -> cl_int;
        fn clEnqueueNDRangeKernel(
            queue: cl_command_queue, kernel: cl_kernel, axes: cl_uint,
            origin: *const usize, threads: *const usize, block: *const usize,
            waits: cl_uint, after: *const cl_event, event: *mut cl_event,
        ) -> cl_int;
    }
    optional {
        fn clSVMAlloc(
            context: cl_context, flags: cl_bitfield, bytes: usize, alignment: cl_uint,
        ) -> *mut c_void;
        fn clSVMFree(context: cl_context, memory: *mut c_void) -> ();
    }
}
