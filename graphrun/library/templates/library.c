/* The host of graphrun's native runtime in a compiled library.

   It picks the program for this CPU, maps and checks the weights, and checks each run's inputs. The
   machine, its arena and its threads are the machine code that a loaded model uses too.
   `kernels/opcodes.py` says what they ask of a host. */

#define _GNU_SOURCE
#include <stdarg.h>
#include <stddef.h>

#include "system.h"

#include "cpu.h"
#include "program.h"

#ifdef _WIN32
#define PUBLIC __declspec(dllexport)
#else
#define PUBLIC __attribute__((visibility("default")))
#endif

/* Kernels call each other as on Linux, on every system. */
#ifdef __x86_64__
#define KERNEL __attribute__((sysv_abi))
#else
#define KERNEL
#endif

#define POOL_ALIGNMENT 128
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

typedef library_status status;
typedef library_tensor tensor;
typedef library_model model;

extern const char graphrun_machine_code[] __attribute__((visibility("hidden")));
extern const char graphrun_tables[] __attribute__((visibility("hidden")));

/* What one run at a time works on. Threads that share a model each borrow their own. */
struct workspace {
    struct workspace *next;
    model *owner;
    int is_busy;
    word records[OUTPUT_COUNT][OUTPUT_WORDS];
    word registers[];
};

struct library_model {
    const struct program *program;
    int threads, is_damaged, has_fixed_seeds;
    uint32_t *code; /* The program's, and then the checking program's. */
    char *weights, *zeros, *pool;
    word system[SYSTEM_WORKER + 1];
    struct workspace *workspaces; /* The list only grows, so it needs no lock. */
};

static word command_machine(word *registers, word command) {
    return ((word(*)(word *, word))(graphrun_machine_code + MACHINE_OFFSET))(registers, command);
}

static const void *table_at(word offset) { return graphrun_tables + offset; }

static word *header_of(const void *buffer) { return (word *)((word)buffer - BUFFER_HEADER_BYTES); }

/* Return the registers of an input, in this order. */
enum { OF_ADDRESS, OF_ROOM, OF_SIZES };
static const uint32_t *registers_of(const struct program *program, int input) {
    return (const uint32_t *)table_at(program->inputs) + INPUT_RULES[input].registers;
}

static tensor input_in(const struct program *program, const word *registers, int at) {
    const uint32_t *numbers = registers_of(program, at);
    tensor input = {(const void *)registers[numbers[OF_ADDRESS]], INPUTS[at].dtype, INPUTS[at].rank};
    for (int axis = 0; axis < input.rank; axis++)
        input.shape[axis] = registers[numbers[OF_SIZES + axis]];
    return input;
}

/* Errors */

static _Thread_local char message[2048];

__attribute__((format(printf, 1, 2))) static void append(const char *format, ...) {
    size_t length = strlen(message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + length, sizeof message - length, format, arguments);
    va_end(arguments);
}

#define FAIL(code, ...) (message[0] = 0, append(__VA_ARGS__), LIBRARY_##code)
#define NO_MEMORY FAIL(OUT_OF_MEMORY, "there is no memory left.")

static void append_type(const tensor *value) {
    int is_known = value->dtype > 0 && value->dtype < COUNT(DTYPE_NAMES);
    if (is_known) append("%s[", DTYPE_NAMES[value->dtype]);
    else append("dtype %d [", value->dtype);
    for (int axis = 0; axis < value->rank && axis < LIBRARY_MAX_RANK; axis++)
        append("%s%lld", axis ? ", " : "", (long long)value->shape[axis]);
    append("%s]", value->rank > LIBRARY_MAX_RANK ? ", ..." : "");
}

/* Append a program's message, with the registers of `numbers` in place of its marks. */
static void append_marked(const char *text, const uint32_t *numbers, const word *registers) {
    static const uint32_t of_cause[] = {REGISTER_CAUSE_0, REGISTER_CAUSE_1, REGISTER_CAUSE_2,
                                        REGISTER_CAUSE_3};
    for (; *text; text++) {
        double real;
        if (*text == INTEGER_MARK) {
            append("%lld", (long long)registers[*numbers++]);
        } else if (*text == FLOAT_MARK) {
            memcpy(&real, &registers[*numbers++], sizeof real);
            append("%g", real);
        } else if (*text == CAUSE_MARK) {
            append_marked((const char *)registers[REGISTER_CAUSE], of_cause, registers);
        } else {
            append("%c", *text);
        }
    }
}

/* Set the message for what the machine has returned, and return the public status. */
static status explain(const struct program *program, const word *registers, word result) {
    if (result == STATUS_DONE) return LIBRARY_OK;
    const uint32_t *error = (const uint32_t *)table_at(program->errors) + 2 * result;
    message[0] = 0;
    append_marked(table_at(error[0]), table_at(error[1]), registers);
    if (result == STATUS_OUT_OF_MEMORY || result == STATUS_OVER_LIMIT)
        return LIBRARY_OUT_OF_MEMORY;
    if (result != STATUS_NO_BLOCK) return LIBRARY_RUN_FAILED;
    for (int at = 0; at < INPUT_COUNT; at++) {
        tensor input = input_in(program, registers, at);
        append("%s%s ", at ? ", " : " They are ", INPUT_RULES[at].quoted_name);
        append_type(&input);
    }
    append(".");
    return LIBRARY_BAD_INPUT;
}

/* Workspaces */

static KERNEL void check_chunk(const word *arguments, word *fault, word chunk, void *scratch);

static word patched(model *self, const struct patch *patch) {
    switch (patch->kind) {
    case PATCH_CODE: return (word)(graphrun_machine_code + patch->operand);
    case PATCH_WEIGHTS: return (word)(self->weights + patch->operand);
    case PATCH_ZEROS: return (word)(self->zeros + patch->operand);
    case PATCH_CHECK_CHUNK: return (word)check_chunk;
    default: return (word)self;
    }
}

/* Decode a program's instructions, which are stored as LEB128. */
static uint32_t *decoded(const struct program *program, uint32_t *code) {
    const uint8_t *next = table_at(program->code);
    for (uint32_t at = 0; at < program->code_count; at++) {
        uint32_t value = *next & 0x7F;
        for (int shift = 7; *next++ & 0x80; shift += 7) value |= (uint32_t)(*next & 0x7F) << shift;
        code[at] = value;
    }
    return code;
}

static struct workspace *new_workspace(model *self, const struct program *program, uint32_t *code) {
    size_t bytes = program->register_count * sizeof(word);
    struct workspace *space = malloc(sizeof *space + bytes);
    if (!space) return NULL;
    word *registers = memcpy(space->registers, table_at(program->registers), bytes);
    const struct patch *patches = table_at(program->patches);
    for (uint32_t at = 0; at < program->patch_count; at++)
        registers[patches[at].number] = patched(self, &patches[at]);
    registers[REGISTER_CODE] = (word)code;
    registers[REGISTER_SYSTEM] = (word)self->system;
    registers[REGISTER_THREADS] = self->threads;
    registers[REGISTER_POOL] = ((word)self->pool + POOL_ALIGNMENT - 1) & -POOL_ALIGNMENT;
    registers[REGISTER_OUTPUTS] = (word)space->records;
    space->next = NULL;
    space->owner = self;
    space->is_busy = 1;
    return space;
}

static void free_workspace(struct workspace *space) {
    command_machine(space->registers, COMMAND_FREE_ARENA);
    free(space);
}

static struct workspace *borrow_workspace(model *self) {
    struct workspace *space = __atomic_load_n(&self->workspaces, __ATOMIC_ACQUIRE);
    for (; space; space = space->next)
        if (!__atomic_exchange_n(&space->is_busy, 1, __ATOMIC_ACQUIRE)) return space;
    if (!(space = new_workspace(self, self->program, self->code))) return NULL;
    while (!__atomic_compare_exchange_n(&self->workspaces, &space->next, space, 0, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE)) {}
    return space;
}

static void return_workspace(struct workspace *space) {
    __atomic_store_n(&space->is_busy, 0, __ATOMIC_RELEASE);
}

/* Opening */

static status choose_program(model *self) {
    int features = cpu_features();
    const char *narrowed = getenv("GRAPHRUN_CPU");
    if (narrowed && *narrowed) {
        const struct level *level = level_called(narrowed);
        if (!level) return FAIL(BAD_ARGUMENT, "the variable GRAPHRUN_CPU names no CPU level.");
        features &= level->features;
    }
    for (int at = 0; at < COUNT(PROGRAMS); at++) {
        self->program = &PROGRAMS[at];
        if (HAS(features, level_called(PROGRAMS[at].level)->features)) return LIBRARY_OK;
    }
    const struct level *least = level_called(self->program->level);
    status failure = FAIL(UNSUPPORTED_CPU, "the library needs a CPU with %s", least->needs);
    append(HAS(cpu_features(), least->features) ? ", which the variable GRAPHRUN_CPU rules out."
                                                : ", which this one lacks.");
    for (int at = COUNT(LEVELS) - 1; at >= 0; at--) {
        if (HAS(features, LEVELS[at].features)) {
            append(" Compile it with --cpu %s.", LEVELS[at].name);
            break;
        }
    }
    return failure;
}

/* Compare one chunk of the weights with its checksums. Four parts keep the CPU's CRC unit busy. */
static KERNEL void check_chunk(const word *arguments, word *fault, word chunk, void *scratch) {
    model *self = (model *)arguments[0];
    word start = chunk * CHUNK_BYTES, left = WEIGHTS_BYTES - start;
    word bytes = left < CHUNK_BYTES ? left : CHUNK_BYTES, part = bytes / 4 / sizeof(uint64_t);
    const uint64_t *words = (const uint64_t *)(self->weights + start);
    uint64_t a = UINT32_MAX, b = a, c = a, d = a;
    for (word at = 0; at < part; at++) {
        a = add_to_crc(a, words[at]);
        b = add_to_crc(b, words[at + part]);
        c = add_to_crc(c, words[at + 2 * part]);
        d = add_to_crc(d, words[at + 3 * part]);
    }
    uint32_t found[] = {~(uint32_t)a, ~(uint32_t)b, ~(uint32_t)c, ~(uint32_t)d};
    if (memcmp(found, table_at(CHECKSUMS_OFFSET + chunk * sizeof found), sizeof found))
        __atomic_store_n(&self->is_damaged, 1, __ATOMIC_RELAXED);
    if (start >= COLD_OFFSET) forget_pages(self->weights + start, bytes);
}

static status load_weights(model *self, const char *path) {
    char beside[PATH_BYTES + sizeof WEIGHTS_FILE];
    if (!path) {
        find_library(graphrun_tables, beside);
        size_t length = strlen(beside);
        while (length && !is_separator(beside[length - 1])) length--;
        strcpy(beside + length, WEIGHTS_FILE);
        path = beside;
    }
    word size = 0;
    const char *cause = map_file(path, WEIGHTS_BYTES, &size, &self->weights);
    if (cause) return FAIL(BAD_WEIGHTS, "cannot read the weights '%s': %s.", path, cause);
    if (self->weights) {
        if (COLD_OFFSET >= HUGE_PAGE) advise_pages(self->weights, COLD_OFFSET, HUGE_PAGE_ADVICE);
        /* This workspace stays in the list, and busy, so that closing always finds one. */
        uint32_t *code = decoded(&CHECKING_PROGRAM, self->code + self->program->code_count);
        struct workspace *space = self->workspaces = new_workspace(self, &CHECKING_PROGRAM, code);
        if (!space) return NO_MEMORY;
        word result = command_machine(space->registers, COMMAND_START);
        if (!self->is_damaged) return explain(&CHECKING_PROGRAM, space->registers, result);
    }
    status failure =
        FAIL(BAD_WEIGHTS, "the weights '%s' are damaged, or are another library's: ", path);
    if (self->weights) append("their checksum differs.");
    else append("they have %lld bytes, not %lld.", (long long)size, (long long)WEIGHTS_BYTES);
    append(" Copy the library and its weights from one compiled folder.");
    return failure;
}

static status allocate_model(model *self) {
    word system[] = {
        [SYSTEM_ALLOCATE] = (word)malloc,
        [SYSTEM_FREE] = (word)free,
        [SYSTEM_COPY] = (word)memcpy,
        [SYSTEM_ADVISE] = (word)advise_pages,
        [SYSTEM_YIELD] = (word)yield_cpu,
        [SYSTEM_PROCESS_ID] = (word)process_id,
        [SYSTEM_START_THREAD] = (word)start_thread,
        [SYSTEM_JOIN_THREAD] = (word)join_thread,
        [SYSTEM_NEW_LOCK] = (word)new_lock,
        [SYSTEM_ACQUIRE] = (word)acquire_lock,
        [SYSTEM_RELEASE] = (word)release_lock,
        [SYSTEM_FREE_LOCK] = (word)free_lock,
        [SYSTEM_FORGET_PAGES] = (word)forget_pages,
        [SYSTEM_WORKER] = (word)(graphrun_machine_code + WORKER_OFFSET),
    };
    memcpy(self->system, system, sizeof self->system);
    self->pool = calloc(1, POOL_ALIGNMENT + POOL_BYTES + self->threads * WORKER_BYTES);
    if (ZERO_BYTES && (self->zeros = map_zeros(ZERO_BYTES)) && ZERO_BYTES >= HUGE_PAGE)
        advise_pages(self->zeros, ZERO_BYTES, HUGE_PAGE_ADVICE);
    size_t words = self->program->code_count + CHECKING_PROGRAM.code_count;
    self->code = malloc(words * sizeof *self->code);
    if (!self->pool || !self->code || (ZERO_BYTES && !self->zeros)) return NO_MEMORY;
    decoded(self->program, self->code);
    return LIBRARY_OK;
}

static void free_model(model *self) {
    if (self->workspaces) command_machine(self->workspaces->registers, COMMAND_STOP_THREADS);
    for (struct workspace *space; (space = self->workspaces); free_workspace(space))
        self->workspaces = space->next;
    if (self->weights) unmap_file(self->weights, WEIGHTS_BYTES);
    if (self->zeros) unmap_zeros(self->zeros, ZERO_BYTES);
    free(self->code);
    free(self->pool);
    free(self);
}

PUBLIC status library_open(const char *weights_path, int threads, model **result) {
    if (!result) return FAIL(BAD_ARGUMENT, "the place for the model is NULL.");
    *result = NULL;
    if (threads < 0 || threads > MOST_THREADS)
        return FAIL(BAD_ARGUMENT, "threads must be from 0 to %d, not %d.", MOST_THREADS, threads);
    model *self = calloc(1, sizeof *self);
    if (!self) return NO_MEMORY;
    self->threads = threads ? threads : usable_cpus();
    status failure = choose_program(self);
    if (!failure) failure = allocate_model(self);
    if (!failure) failure = load_weights(self, weights_path);
    if (failure) free_model(self);
    else *result = self;
    return failure;
}

PUBLIC void library_close(model *self) {
    if (self) free_model(self);
}

/* Running */

static status check_input(int at, const tensor *input) {
    const struct input_rule *rule = &INPUT_RULES[at];
    const char *name = rule->quoted_name;
    int fits = input->dtype == INPUTS[at].dtype && input->rank == INPUTS[at].rank;
    double bytes = rule->element_bytes;
    for (int axis = 0; fits && axis < input->rank; axis++) {
        fits = input->shape[axis] >= rule->low[axis] && input->shape[axis] <= rule->high[axis];
        bytes *= input->shape[axis];
    }
    if (!fits) {
        status failure =
            FAIL(BAD_INPUT, "input %s: it must be %s, but it is ", name, rule->description);
        append_type(input);
        append(".");
        return failure;
    }
    if (bytes > 0x1p56) return FAIL(BAD_INPUT, "input %s: its shape is too large.", name);
    if (bytes && !input->data) return FAIL(BAD_INPUT, "input %s: its data is NULL.", name);
    if (bytes && (word)input->data % rule->element_bytes)
        return FAIL(BAD_INPUT, "input %s: its data is not aligned to its elements' size.", name);
    return LIBRARY_OK;
}

/* Check an input that has a capacity: it must be an output, unchanged but for fewer rows. */
static status check_cache(int at, const tensor *input, int may_grow) {
    const struct input_rule *rule = &INPUT_RULES[at];
    if (!may_grow || rule->grows < 0 || input->axis != rule->grows)
        return FAIL(BAD_INPUT, "input %s: it must be dense here, with a capacity of 0. A growing "
                    "cache goes back to run_growing, as the input that it continues.",
                    rule->quoted_name);
    double bytes = rule->element_bytes;
    for (int axis = 0; axis < input->rank; axis++)
        bytes *= axis == input->axis ? input->capacity : input->shape[axis];
    if (input->data && input->data == input->allocation) {
        word *header = header_of(input->data);
        double padding = header[HEADER_BYTES] - BUFFER_HEADER_BYTES - bytes;
        word rows = __atomic_load_n(&header[HEADER_CLAIMED], __ATOMIC_RELAXED);
        if (padding >= 0 && padding < BUFFER_HEADER_BYTES && input->shape[input->axis] <= rows)
            return LIBRARY_OK;
    }
    return FAIL(BAD_INPUT, "input %s: it has a capacity, but is not as a run gave it.",
                rule->quoted_name);
}

static status set_input(struct workspace *space, int at, const tensor *input, int may_grow) {
    const struct input_rule *rule = &INPUT_RULES[at];
    const void *data = input->data;
    const word *shape = input->shape;
    if (rule->first >= 0 && !input->dtype && !data) {
        data = space->owner->weights + rule->first;
        shape = rule->first_shape;
    } else if (check_input(at, input) || (input->capacity && check_cache(at, input, may_grow))) {
        return LIBRARY_BAD_INPUT;
    }
    const uint32_t *numbers = registers_of(space->owner->program, at);
    word room = may_grow && rule->grows >= 0 ? shape[rule->grows] : 0;
    space->registers[numbers[OF_ADDRESS]] = (word)data;
    space->registers[numbers[OF_ROOM]] = input->data && input->capacity ? input->capacity : room;
    for (int axis = 0; axis < INPUTS[at].rank; axis++)
        space->registers[numbers[OF_SIZES + axis]] = shape[axis];
    return LIBRARY_OK;
}

/* Run on the inputs that are in the registers. Unseeded random ops first get new bits, which are
   SplitMix64's mix of their last ones, the time, the process and the workspace. */
static status run_workspace(struct workspace *space) {
    const struct program *program = space->owner->program;
    word *registers = space->registers;
    const uint32_t *number = table_at(program->random);
    for (; *number && !space->owner->has_fixed_seeds; number++) {
        uint64_t bits = (clock_ticks() ^ (uint64_t)process_id() << 40) + (word)&registers[*number];
        bits += (uint64_t)registers[*number] * UINT64_C(0x9E3779B97F4A7C15);
        bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
        bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
        registers[*number] = bits ^ bits >> 31;
    }
    return explain(program, registers, command_machine(registers, COMMAND_START));
}

/* From here on, a buffer's references are the tensors that the caller has yet to release. */
static void take_output(const word *record, tensor *output) {
    void *buffer = (void *)record[OUTPUT_ADDRESS];
    *output = (tensor){buffer, (int32_t)record[OUTPUT_DTYPE], (int32_t)record[OUTPUT_RANK]};
    output->allocation = buffer;
    memcpy(output->shape, record + OUTPUT_SIZES, output->rank * sizeof(word));
    if (record[OUTPUT_ROWS] >= 0) {
        output->axis = record[OUTPUT_GROWS];
        output->capacity = output->shape[output->axis];
        output->shape[output->axis] = record[OUTPUT_ROWS];
    }
    if (record[OUTPUT_ALLOCATION]) header_of(buffer)[HEADER_REFERENCES] = 1;
    else __atomic_add_fetch(&header_of(buffer)[HEADER_REFERENCES], 1, __ATOMIC_RELAXED);
}

static status run(model *self, const tensor *inputs, tensor *outputs, int may_grow) {
    if (!outputs) return FAIL(BAD_ARGUMENT, "the array of outputs is NULL.");
    struct workspace *space = NULL;
    status failure = LIBRARY_OK;
    if (!self)
        failure = FAIL(BAD_ARGUMENT, "the model is NULL.");
    else if (!inputs && INPUT_COUNT)
        failure = FAIL(BAD_ARGUMENT, "the array of inputs is NULL.");
    else if (!(space = borrow_workspace(self)))
        failure = NO_MEMORY;
    for (int at = 0; !failure && at < INPUT_COUNT; at++)
        failure = set_input(space, at, &inputs[at], may_grow);
    if (!failure) failure = run_workspace(space);
    if (failure) memset(outputs, 0, OUTPUT_COUNT * sizeof *outputs);
    else for (int at = 0; at < OUTPUT_COUNT; at++) take_output(space->records[at], &outputs[at]);
    if (space) return_workspace(space);
    return failure;
}

PUBLIC status library_run(model *self, const tensor *inputs, tensor *outputs) {
    return run(self, inputs, outputs, 0);
}

PUBLIC status library_run_growing(model *self, const tensor *inputs, tensor *outputs) {
    return run(self, inputs, outputs, 1);
}

PUBLIC void library_release(tensor *outputs, int count) {
    for (int at = 0; outputs && at < count; at++) {
        word *header = outputs[at].allocation ? header_of(outputs[at].allocation) : NULL;
        if (header && !__atomic_sub_fetch(&header[HEADER_REFERENCES], 1, __ATOMIC_ACQ_REL))
            free((void *)header[HEADER_ALLOCATION]);
        outputs[at] = (tensor){0};
    }
}

PUBLIC const char *library_last_error(void) { return message; }

PUBLIC const library_value_info *library_input_info(int index) {
    return index >= 0 && index < INPUT_COUNT ? &INPUTS[index] : NULL;
}

PUBLIC const library_value_info *library_output_info(int index) {
    return index >= 0 && index < OUTPUT_COUNT ? &OUTPUTS[index] : NULL;
}

PUBLIC const char *library_cpu_level(const model *self) { return self ? self->program->level : ""; }

/* What follows is for __init__.py alone. Its calls go through `kernels/python_call.py`, which puts
   the inputs into a workspace's registers, and takes the outputs from its records. */

static word run_for_python(word *registers) {
    struct workspace *space = (void *)((char *)registers - offsetof(struct workspace, registers));
    for (int at = 0; at < INPUT_COUNT; at++) {
        tensor input = input_in(space->owner->program, registers, at);
        if (check_input(at, &input)) return LIBRARY_BAD_INPUT;
    }
    return run_workspace(space);
}

PUBLIC word library_python_library(word routines[3]) {
    routines[0] = (word)(graphrun_machine_code + ENTER_OFFSET);
    routines[1] = (word)(graphrun_machine_code + FREE_CAPSULE_OFFSET);
    routines[2] = (word)run_for_python;
    return FINGERPRINT;
}

/* For the check of a new library, before any run: draw the numbers that the numpy engine does. */
PUBLIC void library_python_fix_seeds(model *self) { self->has_fixed_seeds = 1; }

/* Lend a workspace until the model is closed. */
PUBLIC status library_python_workspace(model *self, word addresses[3]) {
    struct workspace *space = borrow_workspace(self);
    if (!space) return NO_MEMORY;
    addresses[0] = (word)space->registers;
    addresses[1] = (word)table_at(self->program->inputs);
    addresses[2] = (word)self->weights;
    return LIBRARY_OK;
}
