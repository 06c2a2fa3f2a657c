/* Decodes with the library `decoder`: in place, from old caches, and on several threads. */

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "decoder.h"

enum { STEPS = 135, CALLERS = 3, ROW = 8, X = 0, KEYS = 1, VALUES = 2 };

/* The inputs or the outputs of one run. */
typedef struct {
    decoder_tensor tensors[3];
} step;

static decoder_model *model;
static step grown[STEPS], copied[STEPS];

static decoder_status run(const step *past, int token, int may_grow, step *present) {
    float x[2 * 2 * ROW];
    for (int at = 0; at < 2 * 2 * ROW; at++) x[at] = (float)((at + 3 * token) % 11) / 8;
    step inputs = *past;
    inputs.tensors[X] = (decoder_tensor){x, DECODER_FLOAT32, 4, {2, 2, 1, ROW}, NULL, 0, 0};
    return (may_grow ? decoder_run_growing : decoder_run)(model, inputs.tensors, present->tensors);
}

static void assert_equal(const step *cache, const step *dense) {
    for (int at = 0; at < 3; at++) {
        const decoder_tensor *a = &cache->tensors[at], *b = &dense->tensors[at];
        assert(!b->capacity && !memcmp(a->shape, b->shape, sizeof a->shape));
        int64_t size = a->shape[2] * a->shape[3];
        int64_t stride = a->capacity ? a->capacity * a->shape[3] : size;
        for (int head = 0; head < 2 * 2; head++)
            assert(!memcmp((const float *)a->data + head * stride,
                           (const float *)b->data + head * size, size * sizeof(float)));
    }
}

/* Continue a cache with another token, and compare with a run that copies. */
static void branch(const step *past, const step *dense, int token) {
    step a, b;
    assert(!run(past, token, 1, &a) && !run(dense, token, 0, &b));
    assert_equal(&a, &b);
    decoder_release(a.tensors, 3);
    decoder_release(b.tensors, 3);
}

static void *branch_from_the_last(void *token) {
    branch(&grown[STEPS - 1], &copied[STEPS - 1], (int)(intptr_t)token);
    return NULL;
}

static void refuse(decoder_status status) {
    assert(status == DECODER_BAD_INPUT);
    puts(decoder_last_error());
}

int main(void) {
    assert(!decoder_open(NULL, 1, &model));
    step empty = {0}, other, failed;
    empty.tensors[KEYS] = (decoder_tensor){NULL, DECODER_FLOAT32, 4, {2, 2, 0, ROW}, NULL, 0, 0};
    empty.tensors[VALUES] = (decoder_tensor){NULL, DECODER_FLOAT32, 4, {2, 2, 0, 3}, NULL, 0, 0};
    int moves = 0;
    for (int at = 0; at < STEPS; at++) {
        assert(!run(at ? &grown[at - 1] : &empty, at, 1, &grown[at]));
        assert(!run(at ? &copied[at - 1] : &empty, at, 0, &copied[at]));
        moves += !at || grown[at].tensors[KEYS].data != grown[at - 1].tensors[KEYS].data;
    }
    assert(moves == 3);

    for (int at = 0; at < STEPS - 1; at += 13) branch(&grown[at], &copied[at], at + 5);
    other = grown[20];
    other.tensors[KEYS].shape[2] = other.tensors[VALUES].shape[2] = 10;
    branch(&other, &copied[9], 0);
    pthread_t callers[CALLERS];
    for (intptr_t at = 0; at < CALLERS; at++)
        pthread_create(&callers[at], NULL, branch_from_the_last, (void *)at);
    for (int at = 0; at < CALLERS; at++) pthread_join(callers[at], NULL);

    refuse(run(&grown[5], 0, 0, &failed));
    other = grown[5], other.tensors[X] = other.tensors[KEYS];
    refuse(decoder_run_growing(model, other.tensors, failed.tensors));
    other = grown[5], other.tensors[KEYS].shape[0] = 3;
    refuse(run(&other, 0, 1, &failed));
    other = grown[STEPS - 1], other.tensors[KEYS].shape[2] += 2;
    refuse(run(&other, 0, 1, &failed));

    decoder_close(model);
    for (int turn = 0; turn < STEPS; turn++) { /* In an order that is neither up nor down. */
        int at = turn * 7 % STEPS;
        assert_equal(&grown[at], &copied[at]);
        decoder_release(grown[at].tensors, 3);
        decoder_release(copied[at].tensors, 3);
    }
    return 0;
}
