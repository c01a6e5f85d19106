// The difference between each element and the one before it in its record.
//
//     pinflow run samples/frames.npy --kernel samples/gradient.cu -o gradient.npy

typedef unsigned long long u64;

extern "C" __global__ void process(const float *in, float *out, u64 count, u64 record_len) {
    u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = i % record_len == 0 ? 0 : in[i] - in[i - 1];
}
