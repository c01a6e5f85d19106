// Elements whose type is known only at launch.
//
// The kernels wait for memory, so a switch that all threads take alike costs nothing, and one
// build serves every type. Products and sums are never fused, so that all devices round alike.

#ifndef __CUDACC__
#pragma OPENCL FP_CONTRACT OFF
#ifdef WIDE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#endif

// The type that arithmetic is done in. Only a WIDE build needs double precision.
#ifdef WIDE
typedef double real;
#else
typedef float real;
#endif

// A type's code is its kind plus its size in bytes, as in src/program.rs.
enum { UNSIGNED = 0x00, SIGNED = 0x10, FLOAT = 0x20, BRAIN_FLOAT = 0x30 };
#define KIND(type) ((type) & 0xf0)
#define SIZE(type) ((type) & 0x0f)
#define SIGN_BIT(type) ((u64)1 << (8 * SIZE(type) - 1))
#define ALL_BITS(type) (2 * SIGN_BIT(type) - 1)

FUNCTION u64 load_bits(GLOBAL const uchar *array, u64 i, uint type) {
    if (SIZE(type) == 4) return ((GLOBAL const uint *)array)[i];
    if (SIZE(type) == 2) return ((GLOBAL const ushort *)array)[i];
    if (SIZE(type) == 8) return ((GLOBAL const u64 *)array)[i];
    return array[i];
}

FUNCTION void store_bits(GLOBAL uchar *array, u64 i, uint type, u64 bits) {
    if (SIZE(type) == 4) ((GLOBAL uint *)array)[i] = (uint)bits;
    else if (SIZE(type) == 2) ((GLOBAL ushort *)array)[i] = (ushort)bits;
    else if (SIZE(type) == 8) ((GLOBAL u64 *)array)[i] = bits;
    else array[i] = (uchar)bits;
}

FUNCTION i64 sign_extend(u64 bits, uint type) {
    return (i64)((bits ^ SIGN_BIT(type)) - SIGN_BIT(type));
}

// Half precision is converted by hand, because drivers disagree about its subnormal numbers.
FUNCTION float from_half(uint bits) {
    uint size = bits & 0x7fff;
    uint wide = size < 0x400    ? as_uint((float)size * 0x1p-24f)
                : size < 0x7c00 ? (size << 13) + (112u << 23)
                                : size << 13 | 0x7f800000;
    return as_float(wide | (bits & 0x8000) << 16);
}

// `bits` without its last `count`, rounded to nearest even.
FUNCTION uint round_off(uint bits, uint count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

FUNCTION uint to_half(float x) {
    uint size = as_uint(x) & 0x7fffffff, sign = as_uint(x) >> 16 & 0x8000;
    if (size > 0x7f800000) return 0x7e00;
    if (size >= 143u << 23) return sign | 0x7c00;
    if (size >= 113u << 23) return sign | round_off(size - (112u << 23), 13);
    return sign | (uint)rint(as_float(size) * 0x1p24f);
}

FUNCTION real load(GLOBAL const uchar *array, u64 i, uint type) {
    u64 bits = load_bits(array, i, type);
    if (KIND(type) == UNSIGNED) return (real)bits;
    if (KIND(type) == SIGNED) return (real)sign_extend(bits, type);
#ifdef WIDE
    return as_double(bits);
#else
    if (KIND(type) == BRAIN_FLOAT) return as_float((uint)bits << 16);
    return SIZE(type) == 2 ? from_half((uint)bits) : as_float((uint)bits);
#endif
}

// Floats round to nearest even. Integers truncate and saturate, and NaN gives 0.
FUNCTION u64 to_bits(real x, uint type) {
    real limit = (real)SIGN_BIT(type);
    if (KIND(type) == UNSIGNED) return x >= 2 * limit ? ALL_BITS(type) : x > 0 ? (u64)x : 0;
    if (KIND(type) == SIGNED) {
        if (isnan(x)) return 0;
        return x >= limit ? SIGN_BIT(type) - 1 : x > -limit ? (u64)(i64)x : SIGN_BIT(type);
    }
#ifdef WIDE
    return as_ulong(x);
#else
    if (KIND(type) == BRAIN_FLOAT) return isnan(x) ? 0x7fc0 : round_off(as_uint(x), 16);
    return SIZE(type) == 2 ? to_half(x) : as_uint(x);
#endif
}

FUNCTION void store(GLOBAL uchar *array, u64 i, uint type, real x) {
    store_bits(array, i, type, to_bits(x, type));
}

FUNCTION real divide(real a, real b) {
#if defined(__NV_CL_C_VERSION) && !defined(WIDE)
    // NVIDIA's OpenCL approximates `/`, which its CUDA rounds correctly.
    asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a / b;
#endif
}

// A product that is not fused, even where NVRTC compiles the source with its default options.
FUNCTION real multiply(real a, real b) {
#if !defined(__CUDACC__)
    return a * b;
#elif defined(WIDE)
    return __dmul_rn(a, b);
#else
    return __fmul_rn(a, b);
#endif
}
