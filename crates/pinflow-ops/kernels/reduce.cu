// Mean and maximum over records, for CUDA and OpenCL. src/host/ has the same in Rust.
//
// The state has `width` cells, a whole number of records, and starts as zeros. `*_add` takes element
// i of a chunk into cell i % width, so that tiny records keep as many threads busy as huge ones.
// `*_fold` merges the `count` cells from `offset` on into the first, and `*_finish` writes the result.
//
// ptx: reduce.ptx --pre-include=elements.h --fmad=false
// ptx: reduce_wide.ptx --pre-include=elements.h --fmad=false -DWIDE

// A sum of floats, in twice their precision.
typedef struct { real high, low; } Pair;

FUNCTION Pair add_pair(Pair sum, real high, real low) {
    real rounded = sum.high + high, taken = rounded - sum.high;
    real lost = (sum.high - (rounded - taken)) + (high - taken) + (sum.low + low);
    sum.high = isfinite(rounded) ? rounded + lost : rounded;
    sum.low = isfinite(sum.high) ? lost - (sum.high - rounded) : 0;
    return sum;
}

FUNCTION real divide_pair(Pair sum, u64 count) {
    real high = (real)count, low = (real)(i64)(count - (u64)high);
    real guess = divide(sum.high, high);
    if (!isfinite(guess)) return guess;
    return guess + divide(fma(-guess, high, sum.high) + sum.low - guess * low, high);
}

#ifdef WIDE
typedef struct { Pair small; } Sum;
#else
// Large values are summed apart and scaled down, so that no sum of finite values overflows.
typedef struct { Pair small, large; } Sum;
#define LARGE 0x1p64f
#endif

KERNEL mean_add(GLOBAL Sum *state, u64 width, GLOBAL const uchar *in, u64 count, uint type) {
    u64 cell = THREAD;
    if (cell >= width) return;
    Sum sum = state[cell];
    for (u64 i = cell; i < count; i += width) {
        real x = load(in, i, type);
#ifdef LARGE
        if (fabs(x) >= LARGE) sum.large = add_pair(sum.large, x * (1 / LARGE), 0);
        else
#endif
            sum.small = add_pair(sum.small, x, 0);
    }
    state[cell] = sum;
}

KERNEL mean_fold(GLOBAL Sum *state, u64 count, u64 offset) {
    u64 cell = THREAD;
    if (cell >= count) return;
    Sum sum = state[cell], other = state[cell + offset];
    sum.small = add_pair(sum.small, other.small.high, other.small.low);
#ifdef LARGE
    sum.large = add_pair(sum.large, other.large.high, other.large.low);
#endif
    state[cell] = sum;
}

KERNEL mean_finish(GLOBAL const Sum *state, GLOBAL uchar *out, u64 count, uint type, u64 records) {
    u64 cell = THREAD;
    if (cell >= count) return;
    Sum sum = state[cell];
    real mean = divide_pair(sum.small, records);
#ifdef LARGE
    if (sum.large.high != 0) {
        Pair all = add_pair(sum.large, sum.small.high * (1 / LARGE), sum.small.low * (1 / LARGE));
        mean = divide_pair(all, records) * LARGE;
    }
#endif
    store(out, cell, type, mean);
}

#ifndef WIDE

// An exact sum of integers, in 128 bits of two's complement.
typedef struct { u64 low, high; } Total;

FUNCTION Total add_total(Total total, u64 low, u64 high) {
    total.low += low;
    total.high += high + (total.low < low ? 1 : 0);
    return total;
}

KERNEL exact_mean_add(GLOBAL Total *state, u64 width, GLOBAL const uchar *in, u64 count, uint type) {
    u64 cell = THREAD;
    if (cell >= width) return;
    Total total = state[cell];
    for (u64 i = cell; i < count; i += width) {
        u64 bits = load_bits(in, i, type);
        bool negative = KIND(type) == SIGNED && bits >= SIGN_BIT(type);
        total = add_total(total, negative ? bits | ~ALL_BITS(type) : bits, negative ? ~(u64)0 : 0);
    }
    state[cell] = total;
}

KERNEL exact_mean_fold(GLOBAL Total *state, u64 count, u64 offset) {
    u64 cell = THREAD;
    if (cell >= count) return;
    state[cell] = add_total(state[cell], state[cell + offset].low, state[cell + offset].high);
}

// Long division. A mean fits 64 bits and `by` 63, so nothing overflows.
FUNCTION u64 divide_total(Total total, u64 by) {
    if (total.high == 0) return total.low / by;
    for (int bit = 0; bit < 64; bit++) {
        total.high = total.high << 1 | total.low >> 63;
        total.low <<= 1;
        if (total.high >= by) total.high -= by, total.low |= 1;
    }
    return total.low;
}

KERNEL exact_mean_finish(GLOBAL const Total *state, GLOBAL uchar *out, u64 count, uint type,
                         u64 records) {
    u64 cell = THREAD;
    if (cell >= count) return;
    Total total = state[cell], inverse = {~total.low, ~total.high};
    bool negative = (i64)total.high < 0;
    if (negative) total = add_total(inverse, 1, 0);
    u64 mean = divide_total(total, records);
    store_bits(out, cell, type, negative ? 0 - mean : mean);
}

// An element's rank among all values of its type: an integer, so that no type needs arithmetic of
// its own. Every NaN ranks above infinity, which is how it reaches the result.
FUNCTION u64 to_rank(u64 bits, uint type) {
    u64 sign = SIGN_BIT(type);
    if (KIND(type) == UNSIGNED) return bits;
    if (KIND(type) == SIGNED) return bits ^ sign;
    u64 infinity = KIND(type) == BRAIN_FLOAT ? 0x7f80
                   : SIZE(type) == 2         ? 0x7c00
                   : SIZE(type) == 4         ? 0x7f800000
                                             : (u64)0x7ff << 52;
    return bits >= sign && bits - sign <= infinity ? bits ^ ALL_BITS(type) : bits | sign;
}

FUNCTION u64 from_rank(u64 rank, uint type) {
    if (KIND(type) == UNSIGNED) return rank;
    return KIND(type) == SIGNED || rank >= SIGN_BIT(type) ? rank ^ SIGN_BIT(type) : ~rank;
}

KERNEL max_add(GLOBAL u64 *state, u64 width, GLOBAL const uchar *in, u64 count, uint type) {
    u64 cell = THREAD;
    if (cell >= width) return;
    u64 rank = state[cell];
    for (u64 i = cell; i < count; i += width) rank = max(rank, to_rank(load_bits(in, i, type), type));
    state[cell] = rank;
}

KERNEL max_fold(GLOBAL u64 *state, u64 count, u64 offset) {
    u64 cell = THREAD;
    if (cell < count) state[cell] = max(state[cell], state[cell + offset]);
}

KERNEL max_finish(GLOBAL const u64 *state, GLOBAL uchar *out, u64 count, uint type, u64 records) {
    u64 cell = THREAD;
    if (cell < count) store_bits(out, cell, type, from_rank(state[cell], type));
}

#endif
