// The difference between each element and the one before it in its record.
//
//     pinflow run samples/frames.npy --kernel samples/gradient.cl -o gradient.npy

kernel void process(global const float *in, global float *out, ulong count, ulong record_len) {
    ulong i = get_global_id(0);
    if (i < count) out[i] = i % record_len == 0 ? 0 : in[i] - in[i - 1];
}
