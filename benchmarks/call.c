/* Times a compiled library called `timed` from C, and prints the median seconds of a call.

   call THREADS SECONDS FILE...

   Each file holds one input: its rank and its sizes as int64, and then its elements. */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "timed.h"

enum { MOST_CALLS = 1 << 20 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void require(int condition, const char *message) {
    if (!condition) fprintf(stderr, "%s\n", message), exit(1);
}

static timed_tensor read_input(const char *path, int32_t dtype) {
    FILE *file = fopen(path, "rb");
    require(file && !fseek(file, 0, SEEK_END), path);
    size_t bytes = ftell(file);
    int64_t *words = malloc(bytes);
    rewind(file);
    require(words && fread(words, 1, bytes, file) == bytes, path);
    fclose(file);
    timed_tensor input = {words + 1 + words[0], dtype, (int32_t)words[0], {0}, NULL, 0, 0};
    for (int axis = 0; axis < input.rank; axis++) input.shape[axis] = words[1 + axis];
    return input;
}

int main(int count, char **arguments) {
    static double seconds[MOST_CALLS];
    timed_tensor inputs[TIMED_INPUT_COUNT], outputs[TIMED_OUTPUT_COUNT];
    timed_model *model;
    require(count == 3 + TIMED_INPUT_COUNT, "usage: call THREADS SECONDS FILE...");
    for (int at = 0; at < TIMED_INPUT_COUNT; at++)
        inputs[at] = read_input(arguments[3 + at], timed_input_info(at)->dtype);
    require(!timed_open(NULL, atoi(arguments[1]), &model), timed_last_error());
    int calls = 0;
    double end = now() + atof(arguments[2]);
    while (calls < 3 || (calls < MOST_CALLS && now() < end)) {
        double start = now();
        require(!timed_run(model, inputs, outputs), timed_last_error());
        timed_release(outputs, TIMED_OUTPUT_COUNT);
        seconds[calls++] = now() - start;
    }
    qsort(seconds, calls, sizeof *seconds, compare);
    printf("%g\n", seconds[calls / 2]);
    timed_close(model);
    return 0;
}
