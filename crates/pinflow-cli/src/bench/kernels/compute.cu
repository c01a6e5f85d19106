// Arithmetic on every element, for as long as the caller likes.

KERNEL compute(GLOBAL const float *x, GLOBAL float *y, unsigned len, unsigned rounds) {
    unsigned i = THREAD;
    if (i >= len) return;
    float value = y[i], add = x[i];
    while (rounds--) value = value * 0.5f + add;
    y[i] = value;
}
