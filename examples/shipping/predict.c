/* Reads points as pairs of numbers, and prints each one's probabilities. See train.py for how to build it. */
#include <stdio.h>

#include "spirals.h"

#define BATCH 256

int main(void) {
    static float points[SPIRALS_IN_POINTS_COUNT(BATCH)], probabilities[SPIRALS_OUT_PROBABILITIES_COUNT(BATCH)];
    for (;;) {
        int count = 0;
        while (count < BATCH && scanf("%f %f", &points[2 * count], &points[2 * count + 1]) == 2) {
            count++;
        }
        if (count == 0) {
            return 0;
        }
        int status = spirals_run(count, points, probabilities);
        if (status != SPIRALS_OK) {
            fprintf(stderr, "%s failed with status %d\n", SPIRALS_NAME, status);
            return 1;
        }
        for (int n = 0; n < count; n++) {
            printf("%.9g %.9g %.9g\n", probabilities[3 * n], probabilities[3 * n + 1], probabilities[3 * n + 2]);
        }
    }
}
