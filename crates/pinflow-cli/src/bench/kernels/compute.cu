// Arithmetic on every element, for as long as the caller likes. It is both CUDA C and OpenCL C.

#ifdef __CUDACC__
#define KERNEL extern "C" __global__
#define GLOBAL
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#else
#define KERNEL kernel
#define GLOBAL global
#define THREAD get_global_id(0)
#endif

KERNEL void compute(GLOBAL const float *x, GLOBAL float *y, unsigned len, unsigned rounds) {
    unsigned i = THREAD;
    if (i >= len) return;
    float value = y[i], add = x[i];
    while (rounds--) value = value * 0.5f + add;
    y[i] = value;
}
