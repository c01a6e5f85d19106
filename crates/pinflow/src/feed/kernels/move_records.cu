// Copies whole records between two arrays. It is both CUDA C and OpenCL C.

#ifdef __CUDACC__
typedef unsigned int uint;
typedef unsigned long long u64;
#define KERNEL extern "C" __global__
#define GLOBAL
#define THREAD (blockIdx.x * (u64)blockDim.x + threadIdx.x)
#define THREADS (gridDim.x * (u64)blockDim.x)
#else
typedef ulong u64;
#define KERNEL kernel
#define GLOBAL global
#define THREAD get_global_id(0)
#define THREADS get_global_size(0)
#endif

// Makes `count` moves, from number `first`. A move is a row of `to` and a row of `from`. A row has
// `words` words of `width` bytes: 16, 4 or 1.
KERNEL void move_records(GLOBAL unsigned char *to, GLOBAL const unsigned char *from,
                         GLOBAL const uint *moves, u64 first, u64 count, u64 words, uint width) {
    for (u64 i = THREAD; i < count * words; i += THREADS) {
        u64 move = i / words, word = i - move * words;
        u64 write = moves[2 * (first + move)] * words + word;
        u64 read = moves[2 * (first + move) + 1] * words + word;
        if (width == 16)
            ((GLOBAL uint4 *)to)[write] = ((GLOBAL const uint4 *)from)[read];
        else if (width == 4)
            ((GLOBAL uint *)to)[write] = ((GLOBAL const uint *)from)[read];
        else
            to[write] = from[read];
    }
}
