// Adds up to MAX_VIEWS views to a run of slices. One source for CUDA and OpenCL.
//
// ptx: texture.ptx -DTEXTURE
// ptx: exact.ptx
//
// A thread owns DEPTH voxels along z, and sums its views in registers, in order. Tiles lie on a
// lattice fixed to the whole volume, so a voxel's sum does not depend on how the work is divided.
// A tile is one block of threads, or PARTS of them on a device whose blocks are smaller.

#ifdef __CUDACC__
#ifndef TEXTURE
// Fewer blocks get the registers to keep all their loads in flight, and leave more of the cache.
#define BOUNDS __launch_bounds__(MAX_VIEWS, 6)
#endif
#define IMAGES cudaTextureObject_t
#define SAMPLE(images, u, v, layer) tex2DLayered<float>(images, u, v, layer)
#define LOAD __ldg
#define MAD fmaf
FUNCTION float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#else
#define IMAGES read_only image2d_array_t
#define SAMPLE(images, u, v, layer) read_imagef(images, BILINEAR, (float4)(u, v, layer, 0)).x
#define LOAD *
#define MAD(a, b, c) ((a) * (b) + (c))
#ifdef TEXTURE
constant sampler_t BILINEAR = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_LINEAR;
#define reciprocal native_recip
#else
// OpenCL promises nothing of the native one's accuracy, so a Newton step follows.
FUNCTION float reciprocal(float x) {
    float r = native_recip(x);
    return r + r * (1.0f - x * r);
}
#endif
#endif

#ifndef PARTS
#define PARTS 1
#endif
#ifndef BOUNDS
#define BOUNDS
#endif

// These and `Launch` are as in src/kernel.rs.
enum { TILE_X = 16, TILE_Y = 8, DEPTH = 8, MAX_VIEWS = TILE_X * TILE_Y };
enum { FROM_ZERO, IN_PLACE, FROM_SUMS };

typedef struct {
    int size_x, size_y, size_z;
    int width, height;
    int first_view, views;
    // The slices to compute, the first of which is the first of `out`.
    int first_z, end_z;
    // What the views are added to, and the slice that `sums` begins with.
    int start, sums_z;
} Launch;

// Where a view sees a tile.
enum { OUTSIDE, ON_BORDER, INSIDE };

FUNCTION float apply(float4 row, float x, float y, float z) {
    return MAD(row.x, x, MAD(row.y, y, MAD(row.z, z, row.w)));
}

// As w is positive, the images of a tile's corners enclose those of all its voxels.
FUNCTION int locate(float4 a, float4 b, float4 c, int x0, int y0, int z0, Launch l) {
    float left = 1e30f, right = -1e30f, top = 1e30f, bottom = -1e30f;
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        float x = (corner & 1 ? min(x0 + TILE_X, l.size_x) - 1 : x0) - l.size_x / 2;
        float y = (corner & 2 ? min(y0 + TILE_Y, l.size_y) - 1 : y0) - l.size_y / 2;
        float z = (corner & 4 ? min(z0 + DEPTH, l.size_z) - 1 : z0) - l.size_z / 2;
        float r = reciprocal(apply(c, x, y, z));
        float u = apply(a, x, y, z) * r + l.width / 2, v = apply(b, x, y, z) * r + l.height / 2;
        left = fmin(left, u), right = fmax(right, u), top = fmin(top, v), bottom = fmax(bottom, v);
    }
    if (right < -1 || left > l.width || bottom < -1 || top > l.height) return OUTSIDE;
    return left > 1 && right < l.width - 2 && top > 1 && bottom < l.height - 2 ? INSIDE : ON_BORDER;
}

#ifndef TEXTURE
// Adding this rounds to a whole number, and leaves that in the low bits. A conversion would share
// a slow unit with the reciprocal.
#define ROUNDER 12582912.0f

// Interpolates at (u, v), counted from the view's middle. It reads within the view whatever they are.
FUNCTION float interpolate(GLOBAL const float *view, float u, float v, int place, Launch l) {
    if (place != INSIDE) {
        u = fmin(fmax(u, (float)-l.width - 2), (float)l.width + 2);
        v = fmin(fmax(v, (float)-l.height - 2), (float)l.height + 2);
    }
    float column = (u - 0.5f) + ROUNDER, row = (v - 0.5f) + ROUNDER;
    float across = u - (column - ROUNDER), down = v - (row - ROUNDER), a, b, c, d;
    uint width = l.width, height = l.height;
    uint i = as_uint(column) + (width / 2 - as_uint(ROUNDER));
    uint j = as_uint(row) + (height / 2 - as_uint(ROUNDER));
    if (place == INSIDE) {
        GLOBAL const float *tap = view + min(j * width + i, (height - 1) * width - 2);
        a = LOAD(tap), b = LOAD(tap + 1), c = LOAD(tap + width), d = LOAD(tap + width + 1);
    } else {
#define PIXEL(i, j) ((i) < width && (j) < height ? LOAD(view + ((j) * width + (i))) : 0.0f)
        a = PIXEL(i, j), b = PIXEL(i + 1, j), c = PIXEL(i, j + 1), d = PIXEL(i + 1, j + 1);
    }
    float upper = MAD(across, b - a, a), lower = MAD(across, d - c, c);
    return MAD(down, lower - upper, upper);
}
#endif

#define ADD_VIEW(value)                                                                            \
    _Pragma("unroll") for (int k = 0; k < DEPTH; k++) {                                            \
        float r = reciprocal(MAD(c.z, (float)k, w));                                               \
        float U = MAD(a.z, (float)k, U0), V = MAD(b.z, (float)k, V0);                              \
        sum[k] = MAD(value, r * r, sum[k]);                                                        \
    }

KERNEL BOUNDS backproject(GLOBAL float *out, GLOBAL const float *sums,
#ifdef TEXTURE
                          IMAGES views,
#else
                          GLOBAL const float *views,
#endif
                          GLOBAL const float4 *matrices, Launch l) {
    LOCAL float4 rows[MAX_VIEWS][3];
    LOCAL int places[MAX_VIEWS];
    LOCAL int seen;
    int thread = BLOCK(0) % PARTS * THREADS_IN_BLOCK + THREAD_IN_BLOCK;
    int x0 = BLOCK(0) / PARTS * TILE_X, y0 = BLOCK(1) * TILE_Y;
    int z0 = (l.first_z / DEPTH + BLOCK(2)) * DEPTH;

    // The threads of a block prepare the views for all of them, in turn.
    if (THREAD_IN_BLOCK == 0) seen = 0;
    BARRIER;
    for (int turn = 0; turn < PARTS; turn++) {
        int view = turn * THREADS_IN_BLOCK + THREAD_IN_BLOCK;
        if (view < l.views) {
            GLOBAL const float4 *matrix = matrices + 3 * (l.first_view + view);
            float4 a = matrix[0], b = matrix[1], c = matrix[2];
            rows[view][0] = a, rows[view][1] = b, rows[view][2] = c;
            int place = places[view] = locate(a, b, c, x0, y0, z0, l);
            if (place != OUTSIDE) seen = 1;
        }
    }
    BARRIER;

    // The texture unit serves four threads at a time, at full rate only if their pixels lie close.
    // So four threads take 2 x 2 voxels, and a warp 8 x 4.
    int x = x0 + ((thread & 1) | (thread >> 1 & 6) | (thread >> 2 & 8));
    int y = y0 + ((thread >> 1 & 1) | (thread >> 3 & 2) | (thread >> 4 & 4));
    if (x >= l.size_x || y >= l.size_y || (!seen && l.start == IN_PLACE)) return;

    size_t slice = (size_t)l.size_x * l.size_y, at = (size_t)y * l.size_x + x;
    GLOBAL const float *from = l.start == FROM_SUMS ? sums : out;
    int from_z = l.start == FROM_SUMS ? l.sums_z : l.first_z;
    float sum[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
        bool wanted = z0 + k >= l.first_z && z0 + k < l.end_z && l.start != FROM_ZERO;
        sum[k] = wanted ? from[(z0 + k - from_z) * slice + at] : 0.0f;
    }

    float px = x - l.size_x / 2, py = y - l.size_y / 2, pz = z0 - l.size_z / 2;
    for (int view = 0, count = seen ? l.views : 0; view < count; view++) {
        int place = places[view];
        if (place == OUTSIDE) continue;
        float4 a = rows[view][0], b = rows[view][1], c = rows[view][2];
        float U0 = apply(a, px, py, pz), V0 = apply(b, px, py, pz), w = apply(c, px, py, pz);
#ifdef TEXTURE
        float middle_u = l.width / 2 + 0.5f, middle_v = l.height / 2 + 0.5f;
        ADD_VIEW(SAMPLE(views, MAD(U, r, middle_u), MAD(V, r, middle_v), l.first_view + view))
#else
        GLOBAL const float *pixels = views + (size_t)(l.first_view + view) * (l.width * l.height);
        if (place == INSIDE) {
            ADD_VIEW(interpolate(pixels, U * r, V * r, INSIDE, l))
        } else {
            ADD_VIEW(interpolate(pixels, U * r, V * r, ON_BORDER, l))
        }
#endif
    }

#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
        if (z0 + k >= l.first_z && z0 + k < l.end_z) out[(z0 + k - l.first_z) * slice + at] = sum[k];
    }
}
