/* Uses the library `lookup` in all the ways that a C program can, right and wrong. */

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "lookup.h"

enum { LENGTH = 40, CALLERS = 3 };

static lookup_model *model;
static float bias[2 * 48], expected[LENGTH * 200];

struct call {
    int64_t ids[LENGTH], count;
    lookup_tensor inputs[LOOKUP_INPUT_COUNT], outputs[LOOKUP_OUTPUT_COUNT];
};

static void prepare(struct call *call) {
    for (int at = 0; at < LENGTH; at++) call->ids[at] = 700 * at;
    call->count = 3;
    call->inputs[0] = (lookup_tensor){call->ids, LOOKUP_INT64, 2, {1, LENGTH}, NULL, 0, 0};
    call->inputs[1] = (lookup_tensor){bias, LOOKUP_FLOAT32, 3, {1, 1, 48}, NULL, 0, 0};
    call->inputs[2] = (lookup_tensor){&call->count, LOOKUP_INT64, 1, {1}, NULL, 0, 0};
    memset(call->outputs, 0xFF, sizeof call->outputs);
}

static void report(const char *label, lookup_status status) {
    printf("%s: %d %s\n", label, (int)status, lookup_last_error());
}

/* Run with a fault in the inputs, and then take the fault out. */
static void fail(const char *label, struct call *call) {
    report(label, lookup_run(model, call->inputs, call->outputs));
    assert(!call->outputs[0].data && !call->outputs[1].allocation);
    prepare(call);
}

static void *run_and_compare(void *unused) {
    struct call call;
    prepare(&call);
    for (int turn = 0; turn < 3; turn++) {
        assert(lookup_run(model, call.inputs, call.outputs) == LOOKUP_OK);
        assert(!memcmp(call.outputs[0].data, expected, sizeof expected));
        lookup_release(call.outputs, LOOKUP_OUTPUT_COUNT);
    }
    assert(!*lookup_last_error()); /* The errors were another thread's. */
    return unused;
}

int main(void) {
    report("no file", lookup_open("absent.weights", 1, &model));
    report("a folder", lookup_open(".", 1, &model));
    report("threads", lookup_open(NULL, -1, &model));
    assert(!model && lookup_open(NULL, 3, &model) == LOOKUP_OK);
    assert(!strcmp(lookup_input_info(1)->name, "bias") && lookup_input_info(1)->shape[0] == -1);
    assert(lookup_output_info(0)->shape[2] == 200 && !lookup_output_info(2));

    struct call first, call;
    prepare(&first);
    assert(lookup_run(model, first.inputs, first.outputs) == LOOKUP_OK);
    assert(first.outputs[0].rank == 3 && first.outputs[0].shape[1] == LENGTH);
    memcpy(expected, first.outputs[0].data, sizeof expected);

    prepare(&call);
    report("no model", lookup_run(NULL, call.inputs, call.outputs));
    call.inputs[1].dtype = LOOKUP_FLOAT64, fail("dtype", &call);
    call.inputs[1].rank = 1000, fail("rank", &call);
    call.inputs[1].shape[2] = 47, fail("size", &call);
    call.inputs[0].shape[1] = -1, fail("negative", &call);
    call.inputs[1].shape[0] = 2, fail("batches", &call);
    call.inputs[0].data = NULL, fail("no data", &call);
    call.inputs[0].data = (char *)call.ids + 1, fail("unaligned", &call);
    call.ids[7] = 30000, fail("index", &call);
    call.count = 1 << 25, fail("memory", &call);

    pthread_t callers[CALLERS];
    for (int at = 0; at < CALLERS; at++) pthread_create(&callers[at], NULL, run_and_compare, NULL);
    for (int at = 0; at < CALLERS; at++) pthread_join(callers[at], NULL);

    lookup_close(model);
    lookup_close(NULL);
    assert(!memcmp(first.outputs[0].data, expected, sizeof expected));
    lookup_release(first.outputs, LOOKUP_OUTPUT_COUNT);
    lookup_release(first.outputs, LOOKUP_OUTPUT_COUNT);
    return 0;
}
