/* Loads a module as RabbitCT's runner does, twice, and checks its volume against a closed form. */
#include <dlfcn.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    unsigned L, S_x, S_y;
    double *A_n;
    float *I_n;
    float R_L, O_L;
    float *f_L;
    unsigned buffer_count;
    float **buffers;
    unsigned N, number;
    double **matrices;
    unsigned available, first_of_subset;
} Data;
_Static_assert(sizeof(Data) == 88 && offsetof(Data, f_L) == 40 && offsetof(Data, N) == 64, "ABI");

enum { L = 12, WIDTH = 40, HEIGHT = 30, VIEWS = 37 };

#define CHECK(condition) \
    if (!(condition)) return fprintf(stderr, "line %d: %s\n", __LINE__, #condition), 1
#define CALL(name) ((bool (*)(Data *))dlsym(module, #name))(&data)

int main(int count, char **arguments) {
    CHECK(count == 2);
    for (int ours = 0; ours < 2; ours++) {
        void *module = dlopen(arguments[1], RTLD_NOW);
        CHECK(module);
        /* u = x + 20, v = y + z / 2 + 15 and w = 2, column by column. */
        double matrix[12] = {2, 0, 0, 0, 2, 0, 0, 1, 0, 40, 30, 2};
        static float image[HEIGHT][WIDTH], volume[L * L * L];
        Data data = {L, WIDTH, HEIGHT, matrix, image[0], 1.5f, -8.25f, .N = VIEWS};
        CHECK(CALL(RCTPrepareAlgorithm) && CALL(RCTLoadAlgorithm) && !data.f_L);
        data.f_L = ours ? volume : NULL;
        for (; data.number < VIEWS; data.number++) {
            for (int i = 0; i < WIDTH * HEIGHT; i++) {
                image[i / WIDTH][i % WIDTH] = i % WIDTH + 3 * (i / WIDTH) + data.number;
            }
            CHECK(CALL(RCTAlgorithmBackprojection));
        }
        /* The volume is whole within the timed calls. */
        for (int i = 0; i < L * L * L; i++) {
            double x = i % L * 1.5 - 8.25, y = i / L % L * 1.5 - 8.25, z = i / L / L * 1.5 - 8.25;
            double wanted = VIEWS * (x + 20 + 3 * (y + z / 2 + 15) + (VIEWS - 1) / 2.0) / 4;
            CHECK(fabs(data.f_L[i] / wanted - 1) < 1e-3);
        }
        CHECK(CALL(RCTFinishAlgorithm) && CALL(RCTUnloadAlgorithm));
        CHECK(data.f_L == (ours ? volume : NULL));

        CHECK(!CALL(RCTAlgorithmBackprojection) && CALL(RCTLoadAlgorithm));
        matrix[4] = NAN;
        CHECK(!CALL(RCTAlgorithmBackprojection) && !CALL(RCTFinishAlgorithm));
        CHECK(CALL(RCTUnloadAlgorithm) && dlclose(module) == 0);
    }
    return 0;
}
