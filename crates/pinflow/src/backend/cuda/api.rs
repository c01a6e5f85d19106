//! The part of `cuda.h` that pinflow uses. The required functions are all in CUDA 10.2.
//!
//! Handles are declared as integers, which 64-bit calling conventions pass as they do pointers.

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};

use crate::backend::table::{constants, functions, types};

types! {
    CUresult = c_int;
    CUdevice = c_int;
    CUdeviceptr = usize;
    CUcontext = usize;
    CUstream = usize;
    CUevent = usize;
    CUmodule = usize;
    CUfunction = usize;
    CUarray = usize;
    CUdevice_attribute = c_int;
    CUfunction_attribute = c_int;
    CUpointer_attribute = c_int;
    CUjit_option = c_int;
    CUmemorytype = c_int;
    CUstreamCaptureMode = c_int;
    CUstreamCaptureStatus = c_int;
    CUtexObject = usize;
    CUarray_format = c_int;
    CUresourcetype = c_int;
    CUaddress_mode = c_int;
    CUfilter_mode = c_int;
    CUDA_ARRAY3D_DESCRIPTOR = super::images::ArrayDescriptor;
    CUDA_RESOURCE_DESC = super::images::ResourceDescriptor;
    CUDA_TEXTURE_DESC = super::images::TextureDescriptor;
    CUDA_RESOURCE_VIEW_DESC = [usize; 14];
    CUDA_MEMCPY3D = super::copy::Memcpy3d;
    CUmemLocationType = c_int;
    CUmemLocation = MemLocation;
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct MemLocation {
    pub kind: CUmemLocationType,
    pub id: c_int,
}

constants! {
    CUresult {
        CUDA_SUCCESS = 0,
        CUDA_ERROR_INVALID_VALUE = 1,
        CUDA_ERROR_OUT_OF_MEMORY = 2,
        CUDA_ERROR_NOT_INITIALIZED = 3,
        CUDA_ERROR_DEINITIALIZED = 4,
        CUDA_ERROR_STUB_LIBRARY = 34,
        CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
        CUDA_ERROR_NO_DEVICE = 100,
        CUDA_ERROR_INVALID_DEVICE = 101,
        CUDA_ERROR_INVALID_IMAGE = 200,
        CUDA_ERROR_INVALID_CONTEXT = 201,
        CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
        CUDA_ERROR_ECC_UNCORRECTABLE = 214,
        CUDA_ERROR_INVALID_PTX = 218,
        CUDA_ERROR_NVLINK_UNCORRECTABLE = 220,
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
        CUDA_ERROR_CONTAINED = 226,
        CUDA_ERROR_OPERATING_SYSTEM = 304,
        CUDA_ERROR_INVALID_HANDLE = 400,
        CUDA_ERROR_NOT_FOUND = 500,
        CUDA_ERROR_NOT_READY = 600,
        CUDA_ERROR_ILLEGAL_ADDRESS = 700,
        CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701,
        CUDA_ERROR_LAUNCH_TIMEOUT = 702,
        CUDA_ERROR_CONTEXT_IS_DESTROYED = 709,
        CUDA_ERROR_ASSERT = 710,
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
        CUDA_ERROR_HARDWARE_STACK_ERROR = 714,
        CUDA_ERROR_ILLEGAL_INSTRUCTION = 715,
        CUDA_ERROR_MISALIGNED_ADDRESS = 716,
        CUDA_ERROR_INVALID_ADDRESS_SPACE = 717,
        CUDA_ERROR_INVALID_PC = 718,
        CUDA_ERROR_LAUNCH_FAILED = 719,
        CUDA_ERROR_TENSOR_MEMORY_LEAK = 721,
        CUDA_ERROR_NOT_PERMITTED = 800,
        CUDA_ERROR_NOT_SUPPORTED = 801,
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,
        CUDA_ERROR_MPS_CLIENT_TERMINATED = 810,
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906,
        CUDA_ERROR_EXTERNAL_DEVICE = 911,
    }
    CUdevice_attribute {
        CU_DEVICE_ATTRIBUTE_MAX_PITCH = 11,
        CU_DEVICE_ATTRIBUTE_INTEGRATED = 18,
        CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY = 19,
        CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_WIDTH = 27,
        CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_HEIGHT = 28,
        CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_LAYERS = 29,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
        CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY = 83,
        CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS = 89,
        CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED = 99,
        CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED = 113,
    }
    CUpointer_attribute {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
        CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    }
    CUfunction_attribute {
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0,
    }
    CUjit_option {
        CU_JIT_ERROR_LOG_BUFFER = 5,
        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6,
    }
    CUdevice {
        CU_DEVICE_CPU = -1,
    }
    CUmemLocationType {
        CU_MEM_LOCATION_TYPE_DEVICE = 1,
        CU_MEM_LOCATION_TYPE_HOST = 2,
    }
    CUmemorytype {
        CU_MEMORYTYPE_HOST = 1,
        CU_MEMORYTYPE_DEVICE = 2,
        CU_MEMORYTYPE_ARRAY = 3,
    }
    CUarray_format {
        CU_AD_FORMAT_FLOAT = 0x20,
    }
    CUresourcetype {
        CU_RESOURCE_TYPE_ARRAY = 0,
    }
    CUaddress_mode {
        CU_TR_ADDRESS_MODE_BORDER = 3,
    }
    CUfilter_mode {
        CU_TR_FILTER_MODE_LINEAR = 1,
    }
    CUstreamCaptureMode {
        CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    }
    CUstreamCaptureStatus {
        CU_STREAM_CAPTURE_STATUS_NONE = 0,
    }
    c_uint {
        CU_MEMHOSTALLOC_PORTABLE = 1,
        CU_MEMHOSTALLOC_DEVICEMAP = 2,
        CU_MEMHOSTREGISTER_PORTABLE = 1,
        CU_MEMHOSTREGISTER_DEVICEMAP = 2,
        CU_MEMHOSTREGISTER_READ_ONLY = 8,
        CUDA_ARRAY3D_LAYERED = 1,
        CU_MEM_ATTACH_GLOBAL = 1,
        CU_MEM_ATTACH_HOST = 2,
        CU_STREAM_DEFAULT = 0,
        CU_STREAM_NON_BLOCKING = 1,
        CU_EVENT_DEFAULT = 0,
        CU_EVENT_DISABLE_TIMING = 2,
    }
}

functions! {
    /// The driver's functions.
    struct Driver: extern "system";
    required {
        fn cuInit(flags: c_uint) -> CUresult;
        fn cuDriverGetVersion(version: *mut c_int) -> CUresult;
        fn cuGetErrorName(status: CUresult, name: *mut *const c_char) -> CUresult;
        fn cuDeviceGetCount(count: *mut c_int) -> CUresult;
        fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> CUresult;
        fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) -> CUresult;
        fn cuDeviceGetPCIBusId(address: *mut c_char, len: c_int, device: CUdevice) -> CUresult;
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) -> CUresult;
        fn cuDeviceGetAttribute(
            value: *mut c_int, which: CUdevice_attribute, device: CUdevice,
        ) -> CUresult;

        fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> CUresult;
        fn cuDevicePrimaryCtxRelease_v2 | cuDevicePrimaryCtxRelease(device: CUdevice) -> CUresult;
        fn cuCtxGetCurrent(context: *mut CUcontext) -> CUresult;
        fn cuCtxGetDevice(device: *mut CUdevice) -> CUresult;
        fn cuCtxSynchronize() -> CUresult;
        fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode) -> CUresult;
        fn cuCtxPushCurrent_v2(context: CUcontext) -> CUresult;
        fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> CUresult;

        fn cuMemAlloc_v2(memory: *mut CUdeviceptr, bytes: usize) -> CUresult;
        fn cuMemFree_v2(memory: CUdeviceptr) -> CUresult;
        fn cuMemAllocManaged(memory: *mut CUdeviceptr, bytes: usize, flags: c_uint) -> CUresult;
        fn cuStreamAttachMemAsync(
            stream: CUstream, memory: CUdeviceptr, bytes: usize, flags: c_uint,
        ) -> CUresult;
        fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> CUresult;
        fn cuMemHostAlloc(host: *mut *mut c_void, bytes: usize, flags: c_uint) -> CUresult;
        fn cuMemFreeHost(host: *mut c_void) -> CUresult;
        fn cuMemHostRegister_v2(host: *mut c_void, bytes: usize, flags: c_uint) -> CUresult;
        fn cuMemHostUnregister(host: *mut c_void) -> CUresult;
        fn cuMemHostGetDevicePointer_v2(
            memory: *mut CUdeviceptr, host: *mut c_void, flags: c_uint,
        ) -> CUresult;
        fn cuPointerGetAttributes(
            count: c_uint, which: *mut CUpointer_attribute, values: *mut *mut c_void,
            address: CUdeviceptr,
        ) -> CUresult;

        fn cuMemcpyHtoDAsync_v2(
            to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream,
        ) -> CUresult;
        fn cuMemcpyDtoHAsync_v2(
            to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream,
        ) -> CUresult;
        fn cuMemcpyDtoDAsync_v2(
            to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream,
        ) -> CUresult;
        fn cuMemsetD8Async(
            to: CUdeviceptr, value: c_uchar, bytes: usize, stream: CUstream,
        ) -> CUresult;

        fn cuArray3DCreate_v2(array: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR) -> CUresult;
        fn cuArrayDestroy(array: CUarray) -> CUresult;
        fn cuTexObjectCreate(
            texture: *mut CUtexObject, resource: *const CUDA_RESOURCE_DESC,
            sampling: *const CUDA_TEXTURE_DESC, view: *const CUDA_RESOURCE_VIEW_DESC,
        ) -> CUresult;
        fn cuTexObjectDestroy(texture: CUtexObject) -> CUresult;
        fn cuMemcpy3DAsync_v2(copy: *const CUDA_MEMCPY3D, stream: CUstream) -> CUresult;

        fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) -> CUresult;
        fn cuStreamDestroy_v2(stream: CUstream) -> CUresult;
        fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) -> CUresult;
        fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext) -> CUresult;
        fn cuStreamQuery(stream: CUstream) -> CUresult;
        fn cuStreamSynchronize(stream: CUstream) -> CUresult;
        fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> CUresult;
        fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> CUresult;
        fn cuEventDestroy_v2(event: CUevent) -> CUresult;
        fn cuEventRecord(event: CUevent, stream: CUstream) -> CUresult;
        fn cuEventQuery(event: CUevent) -> CUresult;
        fn cuEventElapsedTime_v2 | cuEventElapsedTime(
            milliseconds: *mut f32, from: CUevent, to: CUevent,
        ) -> CUresult;

        fn cuModuleLoadDataEx(
            module: *mut CUmodule, image: *const c_void,
            count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void,
        ) -> CUresult;
        fn cuModuleUnload(module: CUmodule) -> CUresult;
        fn cuModuleGetFunction(
            function: *mut CUfunction, module: CUmodule, name: *const c_char,
        ) -> CUresult;
        fn cuFuncGetAttribute(
            value: *mut c_int, which: CUfunction_attribute, function: CUfunction,
        ) -> CUresult;
        fn cuLaunchKernel(
            function: CUfunction,
            blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint,
            shared_bytes: c_uint, stream: CUstream, args: *mut *mut c_void, extra: *mut *mut c_void,
        ) -> CUresult;
    }
    optional {
        fn cuMemPrefetchAsync(
            memory: CUdeviceptr, bytes: usize, to: CUdevice, stream: CUstream,
        ) -> CUresult;
        fn cuMemPrefetchAsync_v2(
            memory: CUdeviceptr, bytes: usize, to: CUmemLocation, flags: c_uint, stream: CUstream,
        ) -> CUresult;
        fn cuMemDiscardAndPrefetchBatchAsync(
            memories: *mut CUdeviceptr, sizes: *mut usize, count: usize,
            to: *mut CUmemLocation, firsts: *mut usize, locations: usize,
            flags: c_ulonglong, stream: CUstream,
        ) -> CUresult;
        fn cuCtxRecordEvent(context: CUcontext, event: CUevent) -> CUresult;
    }
}
